"""Ways in which a file of weights comes to differ from the one that was saved."""

import asyncio
import json
import os

import torch
from safetensors.torch import load_file, save_file

from flowtick import v1 as pb
from flowtick.client import uploads
from gateway.weights.store import Record, Store
from gateway.weights.update_file import Writer

FAULTS = ("missing", "doubled", "renamed", "tensor cut short", "file cut short", "shard doubled", "stray file")


def read(file):
    return {name: tensor.clone() for name, tensor in load_file(file).items()}


def edit(file, change):
    """`change` takes the tensors, and returns those to write."""
    save_file({name: tensor.contiguous() for name, tensor in change(read(file)).items()}, file, {"format": "pt"})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def to_scaled_fp8(tensors):
    """As fp8 converters save a model: each matrix over its scale, and the scale beside it."""
    scaled = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.ndim > 1:
            scale = tensor.float().abs().max() / 448
            scaled |= {name: (tensor / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    return scaled


def spoil(file, fault, number, prefix="model."):
    """`prefix` makes another spelling of a tensor's name."""
    tensors = read(file)
    name = sorted(tensors)[number % len(tensors)]
    tensor, others = tensors[name], {key: value for key, value in tensors.items() if key != name}
    if fault == "file cut short":
        os.truncate(file, number % file.stat().st_size)
    elif fault == "stray file":
        save_file({key: value + 1 for key, value in tensors.items()}, file.with_stem(f"{file.stem}_old"))
    elif fault == "shard doubled":
        first, second = (file.with_stem(f"{file.stem}-0000{n}-of-00002") for n in (1, 2))
        file.rename(first)
        save_file({name: tensor + 1}, second)
        index = {"metadata": {}, "weight_map": dict.fromkeys(others, first.name) | {name: second.name}}
        file.with_suffix(".safetensors.index.json").write_text(json.dumps(index))
    else:
        changed = {
            "missing": {},
            "doubled": {name: tensor, prefix + name: tensor + 1},
            "renamed": {(prefix + name if number % 2 else name.replace(".", "_", 1) + "_"): tensor},
            "tensor cut short": {name: tensor[:-1] if tensor.ndim else tensor[None][:0]},
        }
        edit(file, lambda _: others | changed[fault])


def store_adapter(state_dir, name, weights):
    """Put an adapter in a state folder for any model, without a gateway's checks."""
    upload = uploads.adapter(name, weights, None)
    upload.header.lora.SetInParent()
    store = Store(state_dir)
    update = "0" * 32
    writer = Writer(store.path(update), upload.header)
    writer.write([part.data for part in upload.parts()])
    writer.close()
    record = Record.of(upload.header, str(writer.digest), writer.digest.size, 1)
    asyncio.run(store.commit(pb.StageState(weights_version=1, adapters={name: update}), "", {update: record}))
