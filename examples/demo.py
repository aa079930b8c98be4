"""Make a few FlowGRPO groups with the demo model, and save a contact sheet: python examples/demo.py OUT_DIR"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import flowtick
from flowtick.batch.folder import RESERVED

PROMPTS = ["a red circle", "a blue square on the left", "a green triangle at the top", "a yellow circle on the right"]
FLAGS = ["--seed=0", "--num-outputs-per-prompt=8", "--num-inference-steps=10", "--sde-window-size=2"]


def main(out: Path) -> None:
    # A batch refuses a folder that another model or dtype made, so each run of the demo starts afresh.
    if ((folder := out / "demo-rollouts") / "batch.json").exists():
        for name in filter(RESERVED.fullmatch, os.listdir(folder)):
            (folder / name).unlink()
        (folder / "batch.json").unlink()
    # Without --server, the command starts the demo stack and stops it afterwards.
    command = [sys.executable, "-m", "flowtick", "rollout", "--prompts", "-", "-o", str(folder), *FLAGS]
    if status := subprocess.run(command, input="\n".join(PROMPTS), text=True).returncode:
        sys.exit(status)

    groups = [flowtick.load(file) for file in sorted(folder.glob("*.safetensors"))]
    framed = [np.pad(group.pixels, ((0, 0), (2, 2), (2, 2), (0, 0)), constant_values=255) for group in groups]
    Image.fromarray(np.vstack([np.hstack(list(row)) for row in framed])).save(grid := out / "contact-sheet.png")
    print(f"the images, a group in each row: {grid}")

    group = groups[0]
    print(f'"{PROMPTS[0]}": {len(group.seeds)} outputs, with noise at steps {group.sde_steps}')
    for name, array in group.tensors.items():
        print(f"  {name:<20}{array.dtype.name:<9}{list(array.shape)}")
    print(f"  output 0 has seed {group.seeds[0]} and log-probs {group.all_log_probs[0]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    main(parser.parse_args().out)
