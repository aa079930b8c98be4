"""The requests and the weights of the fault run, for the demo model and for a tiny Wan."""

import base64
import contextlib
import hashlib
import http.client
import io
import json
import random
import shutil
import socket
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import flowtick
from benchmarks.footprint import photo
from flowtick.checkpoint import DEMO
from flowtick.service.channels import split
from tools import random_families

_LARGE_ROWS = 384
_PHOTO_SIZES = ((6000, 4000), (4000, 3000), (12000, 1500))


@dataclass(frozen=True)
class Model:
    makes_clips: bool
    # The width of the transformer's output, and the layer that takes the adapter, with its inputs and outputs.
    outputs: int
    layer: tuple[str, int, int]
    # How often each manner of request comes.
    manners: dict[str, int]

    def write(self, folder: Path) -> Path:
        if self.makes_clips:
            return random_families.write(folder, random_families.wan, unipc=False)
        return Path(shutil.copytree(DEMO, folder))

    def push(self, client: flowtick.Client, kind: str, variant: int) -> int:
        if kind == "base":
            return client.update_weights(
                {"proj_out.bias": np.random.default_rng(variant).normal(0, 0.05, self.outputs)}
            )
        return client.load_adapter("policy", self.adapter(variant), alpha=2)

    def adapter(self, variant: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(variant)
        layer, inputs, outputs = self.layer
        shapes = {f"{layer}.lora_A.weight": (2, inputs), f"{layer}.lora_B.weight": (outputs, 2)}
        return {name: rng.normal(0, 0.1, shape) for name, shape in shapes.items()}

    def start_adapter(self) -> dict[str, np.ndarray]:
        """One that no push sends."""
        return self.adapter(3) | {f"{self.layer[0]}.alpha": np.array(2.0)}

    def request(self, rng: random.Random, embedding_width: int) -> tuple[str, dict[str, Any]]:
        """A manner, and the keywords of a request in it."""
        (manner,) = rng.choices(list(self.manners), list(self.manners.values()))
        colour = rng.choice(["red", "blue", "green"])
        request: dict[str, Any] = {
            "prompt": f"a {colour} {rng.choice(['circle', 'square'])}" + "!" * rng.randrange(9),
            "seed": rng.randrange(2**53),
            "height": 16 * rng.randint(1, 6),
            "width": 16 * rng.randint(1, 6),
            "num_inference_steps": rng.randint(6, 24),
            "num_outputs_per_prompt": rng.randint(1, 4),
            "adapter": rng.choice([None, "policy"]),
        }
        if self.makes_clips:
            request |= {"num_frames": rng.choice([1, 5, 13, 29]), "max_sequence_length": 16}
            request["num_outputs_per_prompt"] = rng.randint(1, 2)
        if manner == "unread":  # one tiny step leaves noise, which makes a reply too large for the socket's buffers
            request |= {"height": 512, "width": 512, "num_outputs_per_prompt": 8}
            return manner, request | {"num_inference_steps": 1, "sigmas": [0.01]}
        request["negative_prompt"] = rng.choice([None, ""])
        if manner in ("photo", "mask"):
            size = rng.choice(_PHOTO_SIZES)
            request["image"] = _photo(size)
            request["mask_image"] = _mask(size) if manner == "mask" else None
        elif manner == "large":
            embeds = np.random.default_rng(request["seed"]).normal(size=(_LARGE_ROWS, embedding_width))
            request |= {"prompt": None, "prompt_embeds": embeds, "max_sequence_length": _LARGE_ROWS}
            request |= {"negative_prompt": None, "negative_prompt_embeds": embeds[::-1]}
            request |= {"num_outputs_per_prompt": 1, "num_inference_steps": 2}
        elif manner == "previews":
            request["preview_every"] = 1
        elif rng.random() < 0.7:
            request |= {"sde_window_size": 2, "sde_type": rng.choice(["sde", "cps", "dance_sde"])}
            request["share_initial_noise"] = rng.random() < 0.3
        if manner == "stalled":  # with a result too large for gRPC to buffer
            request |= {"num_outputs_per_prompt": 4, "height": 128, "width": 128, "return_trajectory_latents": True}
        return manner, request


MODELS = {
    "images": Model(
        makes_clips=False,
        outputs=64,
        layer=("transformer_blocks.0.img_mod.1", 96, 576),
        manners={
            "plain": 66,
            "cancelled": 10,
            "stalled": 5,
            "large": 5,
            "previews": 4,
            "photo": 4,
            "mask": 3,
            "unread": 3,
        },
    ),
    "clips": Model(
        makes_clips=True,
        outputs=16,
        layer=("blocks.0.attn1.to_v", 24, 24),
        manners={"plain": 85, "cancelled": 10, "large": 5},
    ),
}


@cache
def _photo(size: tuple[int, int]) -> bytes:
    return photo(*size)


@cache
def _mask(size: tuple[int, int]) -> bytes:
    mask = Image.new("L", size)
    mask.paste(255, (0, 0, size[0] // 2, size[1]))
    file = io.BytesIO()
    mask.save(file, "PNG")
    return file.getvalue()


def digest(tensors: dict[str, np.ndarray]) -> str:
    return hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest()


def post_and_read_late(address: str, request: dict[str, Any], reads: bool) -> tuple[int, dict[str, Any] | None]:
    """Leave an HTTP reply unread for seconds. Returns its status, and its body unless the caller hangs up."""
    body = {name: value for name, value in request.items() if value is not None}
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.sock.connect(split(address))
        connection.request("POST", "/v1/images/generations", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status == 200:
            time.sleep(5)
            if not reads:
                return response.status, None
        return response.status, json.load(response)


def pixels_of(reply: dict[str, Any]) -> np.ndarray:
    files = [base64.b64decode(item["b64_json"]) for item in reply["data"]]
    return np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in files])
