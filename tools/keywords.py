"""Print the keywords of `generate` and `rollout`, from request.proto, for editors to complete and check.

Their values are `Any`: the client takes arrays, tensors and paths too, and a mixed dict must pass as `**settings`.
"""

import re
import sys
from pathlib import Path

FIELD = re.compile(r"((?:^ +//.*\n)*) +(?:optional )?([\w. ]+) (\w+) = \d+;", re.MULTILINE)
ROLLOUT_ONLY = re.compile(r"^  // Rollout only\.\n\n(.*?)\n\n", re.MULTILINE | re.DOTALL)
HEADER = '''"""The keywords of a request. `make stubs` writes this file from request.proto."""

from typing import Any, TypedDict
'''


def typed_dict(heading: str, proto: str) -> str:
    lines = [f"\nclass {heading}:"]
    for comment, kind, name in FIELD.findall(proto):
        if name != "prompt":  # an argument of its own
            described = " ".join([*comment.replace("//", "").split(), f"({kind})"])
            lines.append(f'    {name}: Any\n    """{described}"""')
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    before, rollout, after = ROLLOUT_ONLY.split(Path(sys.argv[1]).read_text())
    generate = typed_dict("GenerateKeywords(TypedDict, total=False)", before + after)
    print(HEADER, generate, typed_dict("RolloutKeywords(GenerateKeywords, total=False)", rollout), sep="\n", end="")
