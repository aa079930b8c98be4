"""SenseNova-U1 and U1.5: a language model that also generates images, in pixels. Its time is 1 − σ."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from google.protobuf.json_format import MessageToDict
from torch import Tensor

from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint
from flowtick.device.placement import Placement
from flowtick.errors import invalid
from flowtick.media import sizing
from flowtick.models.base import FlowModel, opaque_images
from flowtick.models.inputs import Inputs, SampleStep
from flowtick.models.prompt import Prompt
from flowtick.models.sensenova import images, pixels, source, template
from flowtick.models.sensenova.guidance import EXTRA_ARGS, Guidance
from flowtick.models.sensenova.model import SenseNovaModel, fill, vision_tower
from flowtick.models.sensenova.transformer import SenseNovaTransformer
from flowtick.nn import embeddings
from flowtick.nn.kernels import Kernels
from flowtick.nn.layers import Layers
from flowtick.nn.ops import Ops

_TEXT_GENERATION = ("think", "max_tokens", "temperature", "text_logprobs", "return_kv", "past_key_values")
_IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])
_IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])


@dataclass(frozen=True)
class Tokens:
    """Runs of token IDs, with an image between each run and the next."""

    texts: list[list[int]]
    images: tuple[np.ndarray, ...]


class SenseNova(FlowModel):
    pipeline = "sensenova_u1"
    architecture = SenseNovaTransformer
    served_by = "sensenova_u1"
    fixed_tensors = source.ENCODER_TENSORS
    encoder_parts = ("tokenizer", "words", "patches")

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.config = checkpoint.config("config.json")
        self.side = source.token_side(self.config)
        self.context: int = self.config.get("llm_config", {}).get("max_position_embeddings", 32768)

    def describe(self) -> pb.Capabilities:
        width = self.config.get("llm_config", {}).get("hidden_size")
        others = (source.IMAGES_ONLY, source.EMPTY)
        from_text = "SenseNova builds its guidance branches from text; give prompt"
        served = pb.Capabilities(
            parameters=[*_TEXT_GENERATION, "image", "resolution", "true_cfg_scale", "img_cfg_scale", "extra_args"],
            modalities=["image", "text"],
            input_images=images.rule(self.side),
            size_multiple=self.side,
            latent_channels=3 * self.side**2,
            embedding_width=width,
            conditioning={f"{branch}prompt_embeds": width for branch in others}
            | {f"{branch}prompt_positions": 3 for branch in (source.FULL, *others)},
            remedies={
                **dict.fromkeys(("prompt_ids", "prompt_token_ids", "prompt_embeds", "prompt_embeds_mask"), from_text),
                "negative_prompt": "SenseNova guides away from an empty prompt; set the strength with true_cfg_scale",
                "guidance_scale": "use true_cfg_scale",
                "cfg_normalize": "use cfg_norm in extra_args",
            },
            defaults=pb.Request(height=2048, width=2048, num_inference_steps=50, true_cfg_scale=4, img_cfg_scale=1),
        )
        served.defaults.extra_args.update(EXTRA_ARGS)
        return served

    def load(self, names: Iterable[str], placement: Placement) -> None:
        """The checkpoint is one model, and has no folder for each part."""
        checkpoint = self.checkpoint
        empty = SenseNovaModel.empty(checkpoint)
        self.parts["tokenizer"] = source.tokenizer(checkpoint.path)
        if "transformer" in names:
            wanted = {"transformer": ("", empty)}
        else:
            with torch.device("meta"):
                tower = vision_tower(checkpoint.plain_shapes(), "vision_model")
            wanted = {"words": (source.TOKEN_EMBEDDING, empty.get_submodule(source.TOKEN_EMBEDDING))}
            wanted["patches"] = "vision_model", tower
        placement.require_room(sum(weight.numel() for _, module in wanted.values() for weight in module.parameters()))
        for name, (prefix, module) in wanted.items():
            self.parts[name] = fill(module, checkpoint, prefix, placement.device, placement.dtype).requires_grad_(False)
        if "transformer" in names:
            # An update is compared with the tensors that this stage has not loaded, so they must not change either.
            with checkpoint.hashing(""):
                pass

    def read_images(self, request: pb.Request, warnings: list[str]) -> Sequence[np.ndarray]:
        decoded = opaque_images(request, warnings)
        if request.resolution:
            return tuple(np.array(sizing.scale(one, images.rule(self.side), request.resolution**2)) for one in decoded)
        resizes = (EXTRA_ARGS | MessageToDict(request.extra_args))["do_resize"] and "text" not in request.modalities
        area = images.editing_area(len(request.image)) if resizes else None
        return images.within_bounds(decoded, self.side, area)

    def prompts(self, request: pb.Request, images: Sequence[Any], warnings: list[str]) -> dict[str, Prompt]:
        """One for each guidance branch."""
        prompts = {}
        for branch, text in template.conversations(request).items():
            prompts[branch] = Prompt("prompt", text, None, request, warnings, () if branch == source.EMPTY else images)
        return prompts

    def tokenize(self, prompt: Prompt) -> Tokens:
        """The text is one branch's whole conversation, with a placeholder for each image."""
        images = tuple(prompt.images)
        mark = source.PLACEHOLDER
        marked = (prompt.text or "").replace(mark, source.IMAGE_START + mark + source.IMAGE_END, len(images))
        tokenizer = self.parts["tokenizer"]
        texts = [tokenizer.encode(run, add_special_tokens=False) for run in marked.split(mark, len(images))]
        if (length := sum(map(len, texts)) + len(images)) >= self.context:
            raise invalid("prompt", f"takes {length} tokens with its template; shorten it to under {self.context}")
        return Tokens(texts, images)

    def encode(self, tokens: Tokens, device: torch.device) -> dict[str, Tensor]:
        """The decoder's inputs, and their positions: time, row and column. The tokens of an image share one time."""
        ops = Ops(Kernels(), device, self.parts["words"].weight.dtype)
        tower = Layers(ops, self.parts["patches"])
        embeds = []
        positions = []
        time = 0
        for ids, image in zip(tokens.texts, (*tokens.images, None), strict=True):
            embeds.append(self.parts["words"](torch.tensor(ids, device=device)))
            positions.append(F.pad(torch.arange(time, time + len(ids))[:, None], (0, 2)))
            time += len(ids)
            if image is not None:
                # The authors round input images to bf16, whatever the model's dtype.
                scaled = ((torch.tensor(image) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD).bfloat16()
                embeds.append(
                    pixels.tokens(ops, tower, scaled.to(device).permute(2, 0, 1), source.vision_theta(self.config))
                )
                rows, columns = (range(size // self.side) for size in image.shape[:2])
                positions.append(torch.from_numpy(embeddings.grid([time], rows, columns)))
                time += 1
        return {"prompt_embeds": torch.cat(embeds)[None], "prompt_positions": torch.cat(positions)[None]}

    def euler_config(self) -> Mapping[str, Any]:
        return {}

    def own_sigmas(self, request: pb.Request) -> Tensor:
        own_shift = (EXTRA_ARGS | MessageToDict(request.extra_args))["timestep_shift"]
        if request.flow_shift and own_shift not in (request.flow_shift, EXTRA_ARGS["timestep_shift"]):
            raise invalid("flow_shift", "is timestep_shift in extra_args, which has another value; give one of them")
        shift = request.flow_shift or own_shift
        even = 1 - torch.linspace(0, 1, request.num_inference_steps + 1)
        plain = torch.tensor([*request.sigmas, 0.0]) if request.sigmas else even
        times = 1 - shift * plain / (1 + (shift - 1) * plain)
        if not (shift > 0 and times.isfinite().all() and (times.diff() > 0).all()):
            field = "flow_shift" if request.flow_shift else "sigmas" if request.sigmas else "extra_args"
            raise invalid(field, f"a shift of {shift:g} gives no falling schedule; use one nearer the default")
        return 1 - times

    def noise_scale(self, height: int, width: int) -> float:
        return source.noise_scale(self.config, height, width)

    def noise(self, generator: torch.Generator, shape: tuple[int, ...], height: int, width: int) -> Tensor:
        noise = torch.randn((3, height, width), generator=generator)
        return source.pack(self.noise_scale(height, width) * noise, self.side)

    @classmethod
    def branches(cls, step: SampleStep) -> list[Inputs]:
        guidance = _guidance(step)
        names = source.branches(guidance.scale, guidance.image_scale, int(step.prompts[source.INPUT_IMAGES]))
        rows = []
        for branch in names if guidance.guides(step) else [source.FULL]:
            # A denoiser's steps have none of these: its caches hold them.
            own = {name: branch + name for name in ("prompt_embeds", "prompt_positions", source.THOUGHT)}
            rows.append(
                step.inputs(branch, {name: step.prompts[key] for name, key in own.items() if key in step.prompts})
            )
        return rows

    @classmethod
    def arguments(cls, inputs: Inputs) -> dict[str, Any]:
        size = inputs.height, inputs.width
        return {"hidden_states": inputs.latents, "time": 1 - inputs.timesteps / 1000, "size": size, **inputs.prompt}

    @classmethod
    def combine(cls, step: SampleStep, velocities: Sequence[Tensor]) -> Tensor:
        """The model predicts the clean latents, so those are what its branches give."""
        return -_guidance(step).velocity(step, velocities)

    def decode(self, latents: Tensor, height: int, width: int) -> Tensor:
        return source.unpack(latents, height // self.side, self.side).permute(2, 0, 1)


def _guidance(step: SampleStep) -> Guidance:
    if source.INPUT_IMAGES not in step.prompts:
        remedy = "pass a function that calls your own copy of the model, as tools/sensenova_loop.py does"
        raise invalid("velocity", f"is needed, since this rollout was stored without {source.INPUT_IMAGES}; {remedy}")
    return Guidance(step.parameters, editing=bool(step.prompts[source.INPUT_IMAGES]))
