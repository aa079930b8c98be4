"""Where a model's authors differ from diffusers. The tests' reference is stock diffusers with these corrections.

Every value here is read from the authors' own scripts, which docs/pipelines.md names. None comes from flowtick.
"""

from functools import partial
from typing import Any

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

WAN_NEGATIVE = "，".join(
    [
        *("色调艳丽", "过曝", "静态", "细节模糊不清", "字幕", "风格", "作品", "画作", "画面", "静止", "整体发灰"),
        *("最差质量", "低质量", "JPEG压缩残留", "丑陋的", "残缺的", "多余的手指", "画得不好的手部", "画得不好的脸部"),
        *("畸形的", "毁容的", "形态畸形的肢体", "手指融合", "静止不动的画面", "杂乱的背景", "三条腿", "背景人很多"),
        "倒着走",
    ]
)


def correct(pipeline: Any) -> Any:
    """Mend what a stock pipeline computes in another way than the authors' code. Returns the pipeline."""
    name = type(pipeline).__name__
    if name.startswith("LTX2"):
        from tools.ltx2_reference import OneState

        return OneState(pipeline)
    if name.startswith("QwenImageEdit"):
        pipeline.text_encoder.register_forward_pre_hook(_place_image_tokens, with_kwargs=True)
    if isinstance(pipeline.scheduler, diffusers.UniPCMultistepScheduler):
        pipeline.scheduler = _WanScheduler.from_config(pipeline.scheduler.config, flow_shift=_wan(pipeline)["shift"])
    if name == "WanImageToVideoPipeline":
        pipeline.video_processor.preprocess = _bicubic
        pipeline.encode_image = partial(_clip_embeddings, pipeline.image_encoder)
    return pipeline


def for_request(pipeline: Any, keywords: dict[str, Any]) -> Any:
    """The pipeline that takes these keywords. Diffusers has a second class for Wan's 5B with an image."""
    if not (isinstance(pipeline, diffusers.WanPipeline) and "image" in keywords):
        return pipeline
    animating: Any = _FirstFrameGiven(**pipeline.components, expand_timesteps=True)
    animating.set_progress_bar_config(disable=True)
    animating.video_processor.preprocess = _covering
    return animating


def inpaint_sd3(pipeline: Any, **keywords: Any) -> Any:
    """The image of diffusers' SD3 inpainting pipeline, decoded with the VAE's `shift_factor`, which it forgets."""
    config = pipeline.vae.config
    latents = pipeline(**keywords, output_type="latent").images
    image = pipeline.vae.decode(latents / config.scaling_factor + config.shift_factor).sample
    return pipeline.image_processor.postprocess(image.detach())[0]


def defaults(pipeline: Any, given: dict[str, Any], negative: bool = True) -> dict[str, Any]:
    """The keywords that the authors give and a request leaves out. A rollout takes no `negative` prompt from them."""
    name = type(pipeline).__name__
    values: dict[str, Any] = {}
    if name.startswith("QwenImage"):
        values = {"negative_prompt": " ", "num_inference_steps": 50}
    if name.startswith(("QwenImageEditPlus", "QwenImage21")):
        values["num_inference_steps"] = 40
    if name.startswith("QwenImageLayered"):
        values |= {"cfg_normalize": True, "use_en_prompt": True}
    if name.startswith("StableDiffusion3"):  # Medium
        values = {"num_inference_steps": 50, "guidance_scale": 5.0}
    if name.startswith("Flux2Klein"):
        values = {"num_inference_steps": 4 if pipeline.config.is_distilled else 50}
    elif name.startswith("Flux2"):
        values = {"num_inference_steps": 50, "guidance_scale": 4.0}
    elif name.startswith("FluxKontext"):
        values = {"negative_prompt": "", "num_inference_steps": 30, "guidance_scale": 2.5}
        if "height" in given and "width" in given:  # or diffusers would scale the size to an area of 1024²
            values["max_area"] = given["height"] * given["width"]
    elif name.startswith("Flux") and pipeline.transformer.config.guidance_embeds:
        values = {"negative_prompt": "", "num_inference_steps": 50, "guidance_scale": 3.5}
    elif name.startswith("Flux"):
        values = {"negative_prompt": "", "num_inference_steps": 4, "max_sequence_length": 256}
    if name.startswith("ZImage") and pipeline.scheduler.config.shift == 3:
        values = {"num_inference_steps": 8, "guidance_scale": 0.0}
    elif name.startswith("ZImage"):
        values = {"num_inference_steps": 50, "guidance_scale": 4.0}
    if name.startswith("Krea2"):
        steps, scale = (8, 0.0) if pipeline.config.is_distilled else (52, 3.5)
        values = {"num_inference_steps": steps, "guidance_scale": scale}
    if name == "OneState":
        values = pipeline.defaults()
    if name.startswith("Wan"):
        values = {"negative_prompt": WAN_NEGATIVE, **_wan(pipeline)}
        del values["shift"]
    if "guidance_scale" in given:
        values.pop("guidance_scale_2", None)
    if not negative or "negative_prompt_embeds" in given:
        values.pop("negative_prompt", None)
    return values | given


def _wan(pipeline: Any) -> dict[str, Any]:
    if pipeline.config.expand_timesteps:
        return {"shift": 5.0, "num_inference_steps": 50, "guidance_scale": 5.0}
    from_image = isinstance(pipeline, diffusers.WanImageToVideoPipeline)
    if from_image and pipeline.transformer_2 is not None:
        return {"shift": 5.0, "num_inference_steps": 40, "guidance_scale": 3.5, "guidance_scale_2": 3.5}
    if from_image:  # 480P
        negative = "镜头晃动，" + WAN_NEGATIVE
        return {"shift": 3.0, "num_inference_steps": 40, "guidance_scale": 5.0, "negative_prompt": negative}
    if pipeline.transformer_2 is not None:
        return {"shift": 12.0, "num_inference_steps": 40, "guidance_scale": 4.0, "guidance_scale_2": 3.0}
    return {"shift": 8.0, "num_inference_steps": 50, "guidance_scale": 6.0}  # 1.3B


def _signed(image: Image.Image) -> torch.Tensor:
    return (torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)[None] / 255 - 0.5) / 0.5


def _bicubic(image: Image.Image, height: int, width: int) -> torch.Tensor:
    """Wan's 14B models, where diffusers has Pillow's Lanczos."""
    return F.interpolate(_signed(image), size=(height, width), mode="bicubic")


def _covering(image: Image.Image, height: int, width: int) -> torch.Tensor:
    """Wan's 5B crops an image that diffusers would stretch."""
    factor = max(width / image.width, height / image.height)
    large = _signed(image.resize([round(side * factor) for side in image.size], Image.Resampling.LANCZOS))
    top, left = (large.shape[2] - height) // 2, (large.shape[3] - width) // 2
    return large[..., top : top + height, left : left + width]


def _clip_embeddings(encoder: Any, image: Image.Image, device: Any) -> torch.Tensor:
    """The whole image, squeezed into a square by torch."""
    side = encoder.config.image_size
    pixels = _bicubic(image, side, side) * 0.5 + 0.5
    mean = torch.tensor(transformers.image_utils.OPENAI_CLIP_MEAN).view(3, 1, 1)
    std = torch.tensor(transformers.image_utils.OPENAI_CLIP_STD).view(3, 1, 1)
    return encoder(((pixels - mean) / std).to(device), output_hidden_states=True).hidden_states[-2]


class _FirstFrameGiven(diffusers.WanImageToVideoPipeline):
    """The authors put the image's latents into the sample at once. Diffusers keeps noise there until the end."""

    def prepare_latents(self, *arguments: Any, **keywords: Any) -> Any:
        latents, first, is_free = super().prepare_latents(*arguments, **keywords)
        return torch.where(is_free.bool(), latents, first), first, is_free


def _place_image_tokens(model: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """transformers 4, which Qwen's authors ran, found the images' tokens itself. transformers 5 must be told."""
    is_image = keywords["input_ids"] == model.config.image_token_id
    return arguments, {**keywords, "mm_token_type_ids": is_image.int()}


class _WanScheduler(diffusers.UniPCMultistepScheduler):
    """The authors' plain sigmas run from 0.999 towards 0, and diffusers' from 1 towards 0.001."""

    def set_timesteps(self, num_inference_steps: int, device: Any = None, sigmas: Any = None) -> None:
        if sigmas is None:
            sigmas = np.linspace(float(np.float32(0.999)), 0, num_inference_steps + 1)[:-1]
        super().set_timesteps(num_inference_steps, device, sigmas=sigmas)
