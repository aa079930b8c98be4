"""A tiny checkpoint of each family, and the keywords that suit it. The contract suite runs over all of them."""

import copy
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from unittest import mock

import diffusers
import filelock
import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model
from PIL import Image

from tests.support.local import Local
from tests.support.sensenova_cases import MODEL
from tools import authors, random_model
from tools import random_families as made
from tools.random_ltx2 import ltx2


@dataclass(frozen=True)
class Family:
    write: Callable
    # A small request, and what turns guidance on and off. Both are the stock pipeline's keywords too.
    small: dict
    guided: dict | None
    unguided: dict = field(default_factory=dict)
    pipeline: str | None = None
    # A variant differs from another row in a detail, and takes only the tests against stock.
    variant: bool = False
    # For each field that the family alone takes: another value, and the keywords that it needs beside it.
    changes: dict = field(default_factory=dict)


def _once(name, write, folder):
    """A copy of the checkpoint, which only the first test of the run that needs it builds."""
    built = Path(os.environ["FLOWTICK_TEST_CHECKPOINTS"], name)
    with filelock.FileLock(f"{built}.lock"), tempfile.TemporaryDirectory(dir=built.parent) as drafts:
        if not built.exists():
            write(Path(drafts, "model")).rename(built)
    return shutil.copytree(built, folder, dirs_exist_ok=True)


def _of(make, **options):
    return partial(_once, f"{make.__name__} {options}", partial(made.write, make=make, **options))


PROMPT = "a red circle"
SMALL = {"height": 16, "width": 24, "max_sequence_length": 24}
TRUE_CFG = {"true_cfg_scale": 3.0, "negative_prompt": "blue and blurry"}
CFG = {"guidance_scale": 3.0, "negative_prompt": "blue and blurry"}
NO_CFG = {"guidance_scale": 1.0}


def random_image(width, height, seed=0, mode="RGB"):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, len(mode)), np.uint8))


EDIT = {"height": 32, "width": 48, "image": [random_image(50, 26), random_image(40, 43)]}
CLIP = SMALL | {"width": 32, "num_frames": 5}
ANIMATED = CLIP | {"image": random_image(50, 26)}
# By default, all of LTX-2's guidance is on.
NO_LTX_GUIDANCE = NO_CFG | {"stg_scale": 0.0, "modality_scale": 1.0}
NO_LTX_GUIDANCE |= {f"audio_{name}": scale for name, scale in NO_LTX_GUIDANCE.items()}
LTX_CHANGES = {
    **{
        side + name: (0.3, {})
        for side in ("", "audio_")
        for name in ("stg_scale", "modality_scale", "guidance_rescale")
    },
    "audio_guidance_scale": (2.0, {}),
    "spatio_temporal_guidance_blocks": ([0], {}),
    "max_sequence_length": (2, {}),
    "fps": (8, {}),
}
FAMILIES = {
    "qwen_image": Family(
        partial(_once, "qwen_image", partial(random_model.write, layers=2, heads=2, head_dim=10, vae_dim=4)),
        SMALL | {"height": 32, "width": 48},
        TRUE_CFG,
    ),
    "qwen_image_edit 2511": Family(_of(made.qwen_image_edit), EDIT, TRUE_CFG),
    "qwen_image_edit 2509": Family(_of(made.qwen_image_edit, zero_cond_t=False), EDIT, TRUE_CFG, variant=True),
    "qwen_image_edit": Family(
        _of(made.qwen_image_edit, plus=False, zero_cond_t=False),
        EDIT | {"image": random_image(50, 26)},
        TRUE_CFG,
        variant=True,
    ),
    "qwen_image_layered": Family(
        _of(made.qwen_image_layered),
        {"image": random_image(50, 26, mode="RGBA"), "resolution": made.SIDE, "layers": 2},
        TRUE_CFG,
        changes={
            "layers": (1, {}),
            "resolution": (32, {}),
            "cfg_normalize": (False, {}),
            "use_en_prompt": (False, {"prompt": None, "max_sequence_length": 40}),
        },
    ),
    "qwen_image_21": Family(_of(made.qwen_image_21), {"height": 32, "width": 64}, TRUE_CFG),
    "sd3.5": Family(_of(made.sd3), SMALL, CFG, NO_CFG),
    "sd3 without T5": Family(
        _of(made.sd3, t5=False, qk_norm=None, dual_attention_layers=()), SMALL, {}, NO_CFG, variant=True
    ),
    "flux dev": Family(_of(made.flux), SMALL, TRUE_CFG | {"guidance_scale": 2.0}),
    "flux schnell": Family(_of(made.flux, dev=False), SMALL, TRUE_CFG, variant=True),
    "flux kontext": Family(
        _of(made.flux, kontext=True),
        SMALL | {"image": random_image(50, 26), "resolution": 32},
        TRUE_CFG | {"guidance_scale": 2.0},
    ),
    "flux kontext from text": Family(_of(made.flux, kontext=True), SMALL, TRUE_CFG, variant=True),
    "flux2 klein base editing": Family(
        _of(made.flux2_klein),
        SMALL | {"image": [random_image(50, 26), random_image(21, 23)]},
        {"guidance_scale": 3.0},
        NO_CFG,
    ),
    "flux2 klein base": Family(_of(made.flux2_klein), SMALL, {"guidance_scale": 3.0}, NO_CFG),
    "flux2 klein": Family(_of(made.flux2_klein, distilled=True), SMALL, None, variant=True),
    "flux2 dev editing": Family(
        _of(made.flux2),
        SMALL | {"max_sequence_length": 160, "image": [random_image(50, 26), random_image(21, 23)]},
        None,
    ),
    "flux2 dev": Family(
        _of(made.flux2), SMALL | {"max_sequence_length": 160, "guidance_scale": 2.0}, None, variant=True
    ),
    "krea2": Family(_of(made.krea2), SMALL | {"height": 32, "width": 48}, CFG, {"guidance_scale": 0.0}),
    "krea2 turbo": Family(_of(made.krea2, distilled=True), SMALL | {"height": 32, "width": 48}, CFG, variant=True),
    "z_image": Family(_of(made.z_image), SMALL, CFG, {"guidance_scale": 0.0}),
    "z_image turbo": Family(_of(made.z_image, turbo=True), SMALL, CFG, variant=True),
    "wan 2.2 a14b": Family(
        _of(made.wan, two=True),
        CLIP,
        CFG | {"guidance_scale_2": 2.0},
        NO_CFG,
        changes={"guidance_scale_2": (4.0, {}), "boundary_ratio": (0.2, {})},
    ),
    "wan 2.2 5b": Family(_of(made.wan, five_b=True), CLIP | {"height": 32, "width": 64}, CFG, NO_CFG, variant=True),
    "wan 2.2 5b from an image": Family(_of(made.wan, five_b=True), ANIMATED | {"height": 32, "width": 64}, CFG, NO_CFG),
    "wan 2.2 i2v a14b": Family(
        _of(made.wan, two=True, from_image=True),
        ANIMATED,
        CFG | {"guidance_scale_2": 2.0},
        NO_CFG,
        changes={"guidance_scale_2": (4.0, {}), "boundary_ratio": (0.2, {})},
    ),
    "wan 2.1 i2v": Family(
        _of(made.wan, from_image=True),
        ANIMATED | {"max_sequence_length": 512},
        CFG,
        NO_CFG,
        changes={"max_sequence_length": (2, {})},
    ),
    "wan 2.1": Family(_of(made.wan), CLIP, CFG, NO_CFG, variant=True),
    "wan 2.1 with euler": Family(_of(made.wan, unipc=False), CLIP | {"num_frames": 1}, CFG, NO_CFG, variant=True),
    "ltx 2.3 from an image": Family(_of(ltx2), ANIMATED, CFG, NO_LTX_GUIDANCE, changes=LTX_CHANGES),
    "ltx 2.3": Family(_of(ltx2), CLIP, CFG, NO_LTX_GUIDANCE, variant=True, changes=LTX_CHANGES),
    "ltx 2": Family(
        _of(ltx2, later=False), CLIP | {"fps": 16}, CFG, NO_LTX_GUIDANCE, variant=True, changes=LTX_CHANGES
    ),
    "a user's own": Family(_of(made.aura_flow), SMALL, CFG, NO_CFG, "examples.custom_model:AuraFlow"),
}

# diffusers has no pipeline for it, so it takes only the tests that need none.
SENSENOVA = Family(
    partial(shutil.copytree, MODEL),
    {"height": 32, "width": 64},
    {"think": True, "max_tokens": 5, "temperature": 0.8},
    {"true_cfg_scale": 1.0},
)


class Served:
    def __init__(self, family, folder):
        self.family, self.folder = family, family.write(folder)
        self.plain = {"prompt": PROMPT, **family.small, **family.unguided}
        self.guided = {"prompt": PROMPT, **family.small, **(family.guided or {})}

    def serve(self, dtype=torch.float32, **options):
        return Local(self.folder, dtype, self.family.pipeline, **options)

    @cached_property
    def local(self):
        return self.serve()

    @cached_property
    def stock(self):
        return load_stock(self.folder)

    def base(self, dtype=torch.float32):
        """A new copy of the transformer; or of both, in a ModuleDict."""
        kind = type(self.stock.transformer)
        found = {
            path.name: kind.from_pretrained(path, dtype=dtype) for path in sorted(self.folder.glob("transformer*"))
        }
        return torch.nn.ModuleDict(found) if len(found) > 1 else found["transformer"]

    def stock_on(self, model):
        """The stock pipeline with what `base` returned."""
        changed = copy.copy(self.stock)
        vars(changed).update(model.items() if isinstance(model, torch.nn.ModuleDict) else {"transformer": model})
        return changed

    def policy(self, dtype=torch.float32):
        """The transformer with peft's LoRA on every linear layer, as training would leave it."""
        torch.manual_seed(0)
        policy = get_peft_model(self.base(dtype), LoraConfig(r=3, lora_alpha=5, target_modules="all-linear"))
        for name, weight in policy.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(0, 0.03)
        return policy


def load_stock(folder):
    given = dict.fromkeys(() if (folder / "tokenizer_3").exists() else ("text_encoder_3", "tokenizer_3"))
    index = json.loads((folder / "model_index.json").read_text())
    kind = getattr(diffusers, index["_class_name"])
    has_processor = all(index.get("processor", [None]))
    if has_processor:
        given["processor"] = made.processor(getattr(transformers, index["processor"][1]), folder / "processor")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **given)
    pipeline.set_progress_bar_config(disable=True)
    if has_processor and (folder / "flowtick.json").exists():
        pipeline.__class__ = _scaled_down(kind)
    if kind is diffusers.FluxKontextPipeline:
        pipeline.__class__ = _with_resolution(kind)
    if kind in (diffusers.Flux2KleinPipeline, diffusers.Flux2Pipeline):  # whose least side is that of 4 tokens
        check = pipeline.image_processor.check_image_input
        pipeline.image_processor.check_image_input = partial(check, min_side_length=8 * pipeline.vae_scale_factor)
    return authors.correct(pipeline)


def _scaled_down(kind):
    """The stock pipeline, with the areas that it has written into its code shrunk as the tiny checkpoint's are."""
    module = sys.modules[kind.__module__]
    original = module.calculate_dimensions

    class ScaledDown(kind):
        def __call__(self, **keywords):
            side = keywords.pop("resolution", made.SIDE)
            if "Layered" in kind.__name__:  # which takes only 640 and 1024
                keywords["resolution"] = 1024

            def scaled(area, ratio):
                return original(area * ((side if area == 1024**2 else made.SIDE) / 1024) ** 2, ratio)

            with mock.patch.object(module, "calculate_dimensions", scaled):
                return super().__call__(**keywords)

    ScaledDown.__name__ = kind.__name__
    return ScaledDown


def _with_resolution(kind):
    """Kontext's stock pipeline, with the sizes that it prefers scaled to a `resolution`."""
    module = sys.modules[kind.__module__]

    class WithResolution(kind):
        def __call__(self, resolution=1024, **keywords):
            step = 2 * self.vae_scale_factor
            image = keywords.get("image")
            sizes = module.PREFERRED_KONTEXT_RESOLUTIONS
            if image is not None:
                nearest = min(sizes, key=lambda size: abs(size[0] / size[1] - image.width / image.height))
                sizes = [[round(side * resolution / 1024 / step) * step for side in nearest]]
            with mock.patch.object(module, "PREFERRED_KONTEXT_RESOLUTIONS", sizes):
                return super().__call__(**keywords)

    WithResolution.__name__ = kind.__name__
    return WithResolution
