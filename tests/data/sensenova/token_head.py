"""Turns the tiny U1.5 checkpoint into a U1 one. The head's weights come from a seed, as they would take 50 MB."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

_SHAPES = {"0.weight": (4096, 64), "0.bias": (4096,), "2.weight": (3072, 4096), "2.bias": (3072,)}


def write_u1(folder: Path) -> Path:
    shutil.copytree(Path(__file__).parent / "model", folder, copy_function=shutil.copyfile)
    weights = {name: w for name, w in load_file(folder / "model.safetensors").items() if "fm_head" not in name}
    random = np.random.RandomState(0)  # NumPy keeps this generator's stream fixed across versions
    for name, shape in _SHAPES.items():
        bound = (3 / shape[-1]) ** 0.5
        weights[f"fm_modules.fm_head.{name}"] = random.uniform(-bound, bound, shape).astype(np.float32)
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"use_pixel_head": False}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
