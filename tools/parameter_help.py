"""Print the comment above each field of a .proto file, as JSON."""

import json
import re
import sys
from pathlib import Path

FIELD = re.compile(r"((?:^ +//.*\n)*) +[\w. ]+ (\w+) = \d+;", re.MULTILINE)

if __name__ == "__main__":
    fields = FIELD.findall(Path(sys.argv[1]).read_text())
    print(json.dumps({name: " ".join(comment.replace("//", "").split()) for comment, name in fields}, indent=1))
