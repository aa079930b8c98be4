"""Adapters as trainers write them, and what flowtick makes of an upload, as dense weights."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from flowtick import adapters
from flowtick.client import uploads
from flowtick.device.placement import to_torch
from flowtick.nn.updates import LowRank


class Lora(NamedTuple):
    """One layer's, with the arithmetic of peft, kohya, OneTrainer and ComfyUI."""

    down: torch.Tensor
    up: torch.Tensor
    alpha: float

    @classmethod
    def random(cls, shape, rank=2, alpha=1.0):
        return cls(torch.randn(rank, shape[1]), torch.randn(shape[0], rank), alpha)

    @property
    def delta(self):
        return self.alpha / len(self.down) * self.up @ self.down


def written(loras, prefix="", factors=("lora_down.weight", "lora_up.weight"), dot=".", alphas=True):
    """The tensors of a file. A format without `alphas` has the scale in `up`."""
    tensors = {}
    for layer, (down, up, alpha) in loras.items():
        name = prefix + layer.replace(".", dot)
        tensors[f"{name}.{factors[0]}"] = down
        tensors[f"{name}.{factors[1]}"] = up if alphas else up * alpha / len(down)
        if alphas:
            tensors[f"{name}.alpha"] = torch.tensor(alpha)
    return tensors


def lokr(shape, factor=4, factored=(), alpha=1.0):
    """One layer's tensors, and LyCORIS' update. `factor` bounds the first matrix's sides, and the rank is 2."""
    rows, columns = (max(n for n in range(1, factor + 1) if size % n == 0) for size in shape)
    tensors = {"alpha": torch.tensor(alpha)}
    matrices = []
    for name, (height, width) in (("lokr_w1", (rows, columns)), ("lokr_w2", (shape[0] // rows, shape[1] // columns))):
        if name in factored:
            tensors |= {f"{name}_a": torch.randn(height, 2), f"{name}_b": torch.randn(2, width)}
            matrices.append(tensors[f"{name}_a"] @ tensors[f"{name}_b"])
        else:
            tensors[name] = torch.randn(height, width)
            matrices.append(tensors[name])
    return tensors, torch.kron(*matrices) * (alpha / 2 if factored else 1)


def deltas(loras):
    return {f"{layer}.weight": lora.delta for layer, lora in loras.items()}


def save(tensors, file, metadata=None):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, file, metadata)
    return file


def received(upload):
    """The tensors as a denoiser gets them."""
    return {spec.name: to_torch(one()) for spec, one in zip(upload.header.tensors, upload.readers, strict=True)}


def read(source, transformers, alpha=None, transformer=None):
    upload = uploads.adapter("a", source, alpha, transformer)
    return adapters.read_adapter(received(upload), upload.header.lora, transformers)


def read_file(tensors, model, metadata=None):
    with tempfile.TemporaryDirectory() as folder:
        return read(save(tensors, Path(folder, "lora.safetensors"), metadata), {"transformer": model})["transformer"]


def dense(changes, model):
    """What `changes` add to each of the model's tensors."""
    added = {name: torch.zeros(tensor.shape) for name, tensor in model.state_dict().items()}
    for name, difference in changes.differences.items():
        assert difference.shape == model.get_parameter(name).shape
        added[name] += difference
    for layer, updates in changes.updates.items():
        for update in updates:
            if isinstance(update, LowRank):
                matrix = update.up.float() @ update.down.float()
            else:
                matrix = torch.kron(update.first.float(), update.second.float())
            weight = model.get_submodule(layer).weight
            assert matrix.shape == weight.flatten(1).shape
            added[f"{layer}.weight"] += update.scaling * matrix.view(weight.shape)
    for name, value in changes.replacements.items():
        added[name] += value - model.get_parameter(name).detach()
    return added


def merge(added, model):
    for name, tensor in model.state_dict().items():
        tensor += added[name]
    return model
