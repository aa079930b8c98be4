"""A tiny random checkpoint of each family, with the latents' sizes that UniRL has written into its code."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from string import ascii_lowercase

import diffusers
import transformers

from tests.support.sensenova_cases import MODEL
from tools import random_families as made
from tools import random_model
from tools.random_ltx2 import ltx2


def sd3(folder):
    made.write(folder, made.sd3, in_channels=16, out_channels=16, vae_levels=4)
    # UniRL loads each tokenizer by the published model's class.
    letters = [*ascii_lowercase, *(f"{letter}</w>" for letter in ascii_lowercase)]
    words = {word: index for index, word in enumerate(["<|startoftext|>", "!", "<|endoftext|>", *letters])}
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *ascii_lowercase)]
    clip = transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=77)
    t5 = transformers.T5Tokenizer(vocab=pieces, extra_ids=0)
    index = json.loads((folder / "model_index.json").read_text())
    for name, tokenizer in {"tokenizer": clip, "tokenizer_2": clip, "tokenizer_3": t5}.items():
        shutil.rmtree(folder / name)
        tokenizer.save_pretrained(folder / name)
        index[name] = ["transformers", type(tokenizer).__name__]
    (folder / "model_index.json").write_text(json.dumps(index))


def qwen_image_edit_plus(folder):
    """With the processor's half for video, which UniRL loads."""
    made.write(folder, made.qwen_image_edit)
    transformers.Qwen2VLVideoProcessor().save_pretrained(folder / "processor")


def widened(pipeline, vae, **channels):
    pipeline.vae = vae
    for name in ("transformer", "transformer_2"):
        if model := getattr(pipeline, name, None):
            config = {key: value for key, value in model.config.items() if not key.startswith("_")}
            setattr(pipeline, name, type(model)(**config | channels))
    return pipeline


def z_image():
    return widened(made.z_image(), made.vae(16, 4, scaling_factor=0.36, shift_factor=0.11), in_channels=16)


def klein(distilled=False):
    return widened(made.flux2_klein(distilled), made.vae(32, 4, diffusers.AutoencoderKLFlux2), in_channels=128)


def wan(two=False, from_image=False):
    vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 2, 2], num_res_blocks=1)
    pipeline = made.wan(two, from_image=from_image)
    return widened(pipeline, vae, in_channels=36 if from_image else 16, out_channels=16)


def sensenova(folder):
    """With the names of the published config."""
    shutil.copytree(MODEL, folder)
    config = json.loads((folder / "config.json").read_text())
    config["model_type"] = "neo_chat"
    config["llm_config"] |= {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
    config["vision_config"] |= {"model_type": "neo_vision", "downsample_ratio": 0.5, "llm_hidden_size": 64}
    (folder / "config.json").write_text(json.dumps(config))


@dataclass(frozen=True)
class Family:
    write: Callable
    # UniRL's package for it, and how the names of its classes start.
    package: str
    prefix: str
    blocks: str
    config: dict = field(default_factory=dict)
    sampling: dict = field(default_factory=dict)
    takes_image: bool = False
    targets: str = "to_q,to_v,to_out.0"
    sampling_class: str = "unirl.types.sampling.DiffusionSamplingParams"

    def path(self, module, kind):
        return f"unirl.models.{self.package}.{module}.{self.prefix}{kind}"

    @property
    def conditions(self):
        return self.path("conditions", "Conditions").replace("wan22", "wan21").replace("WAN22", "WAN21")


def _of(make, **options):
    return partial(made.write, make=make, **options)


QWEN_BLOCKS = "QwenImageTransformerBlock"
KLEIN = {"package": "flux2_klein", "prefix": "Flux2Klein", "config": {"max_sequence_length": 32}}
KLEIN |= {"blocks": "Flux2TransformerBlock,Flux2SingleTransformerBlock"}
# UniRL's own code for Wan's VAE takes only the published size. A shift of 3 puts a step on the boundary of 0.9.
WAN = {"blocks": "WanTransformerBlock", "config": {"load_vae": False, "shift": 3.0}}
WAN22 = WAN | {"package": "wan22", "prefix": "WAN22", "config": WAN["config"] | {"boundary_ratio": 0.9}}
CLIP = {"num_frames": 5}
FAMILIES = {
    "sd3.5": Family(sd3, "sd3", "SD3", "JointTransformerBlock"),
    "qwen_image": Family(
        partial(random_model.write, layers=2, heads=2, head_dim=16, vae_dim=4), "qwen_image", "QwenImage", QWEN_BLOCKS
    ),
    "qwen_image_edit_plus": Family(
        qwen_image_edit_plus, "qwen_image_edit_plus", "QwenImageEditPlus", QWEN_BLOCKS, takes_image=True
    ),
    "flux2_klein": Family(_of(klein), **KLEIN),
    "flux2_klein editing": Family(_of(klein), **KLEIN, takes_image=True),
    "flux2_klein distilled": Family(_of(klein, distilled=True), **KLEIN, sampling={"guidance_scale": 1.0}),
    "z_image": Family(_of(z_image), "z_image", "ZImage", "ZImageTransformerBlock"),
    "wan21": Family(_of(wan), "wan21", "WAN21", **WAN, sampling=CLIP),
    "wan21 from an image": Family(_of(wan, from_image=True), "wan21", "WAN21", **WAN, sampling=CLIP, takes_image=True),
    "wan22": Family(_of(wan, two=True), **WAN22, sampling=CLIP | {"guidance_scale_2": 2.0}),
    "wan22 from an image": Family(_of(wan, two=True, from_image=True), **WAN22, sampling=CLIP, takes_image=True),
    "ltx2": Family(
        _of(ltx2, later=False, published_latents=True),
        "ltx2",
        "LTX2",
        "LTX2VideoTransformerBlock",
        config={"enable_audio": True, "max_sequence_length": 16},
        sampling={"num_frames": 9},
    ),
    "sensenova_u1": Family(
        sensenova,
        "sensenova_u1",
        "SenseNovaU1",
        "Qwen3DecoderLayer",
        targets="q_proj_mot_gen,v_proj_mot_gen",
        sampling_class="unirl.models.sensenova_u1.diffusion.SenseNovaU1DiffusionParams",
    ),
}
