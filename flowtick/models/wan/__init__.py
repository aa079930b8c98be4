"""Wan 2.1 and 2.2. 2.2's A14B has two transformers, and its 5B a VAE that compresses more.

The 14B image-to-video models read the image in further channels of their input, and 2.1's also through CLIP. The 5B
takes an image or none. Its latents are the sample's first frame, which has the timestep 0 and never changes.
"""

import dataclasses
import html
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint, parts
from flowtick.device.placement import Placement
from flowtick.errors import invalid
from flowtick.media import sizing
from flowtick.models.base import WARM_UP_GRID, FlowModel, opaque_images, prompt_fields
from flowtick.models.inputs import Inputs, SampleStep
from flowtick.models.prompt import Prompt
from flowtick.models.wan import experts, first_frame, recipes, vae
from flowtick.models.wan.first_frame import FirstFrame
from flowtick.models.wan.transformer import TEXT_ROWS, WanTransformer
from flowtick.protocol import parameters
from flowtick.protocol.adapter_keys import FIRST, SECOND
from flowtick.protocol.parameters import FIRST_FRAME

# That of verl-omni's DanceGRPO recipe, for Euler steps on a checkpoint whose own scheduler is UniPC.
_EULER_SHIFT = 5.0
_LATENTS_PER_TOKEN = 2 * 2


class Tokens(NamedTuple):
    ids: list[int]
    rows: int


class Wan(FlowModel):
    pipeline = "WanPipeline"
    architecture = WanTransformer

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        parts.class_of(checkpoint, "transformer")  # diffusers lets a checkpoint leave it out
        self.transformers = [name for name in (FIRST, SECOND) if parts.present(checkpoint, name)]
        self.index = checkpoint.config("model_index.json")
        shift = self.scheduler_config.get("flow_shift")
        self.recipe = recipes.recognise(self.index, self.config, shift, len(self.transformers))
        # Wan 2.1's VAE was saved before its config had these.
        self._stride = self.vae_config.get("scale_factor_spatial") or 8
        self._frame_stride = self.vae_config.get("scale_factor_temporal") or 4
        self._channels = self.config.get("out_channels") or self.config["in_channels"]
        self._needs_image = recipes.needs_image(self.config)
        self._keeps_first_frame = bool(self.index.get("expand_timesteps"))
        self._has_clip = bool(self.config.get("image_dim"))
        self._check_release()
        if self._needs_image or self._keeps_first_frame:
            self.encoder_parts = (*self.encoder_parts, "vae")
        if self._has_clip:
            self.encoder_parts = (*self.encoder_parts, "image_encoder")

    def _check_release(self) -> None:
        remedy = "give a T2V, I2V or TI2V checkpoint"
        if self.config.get("pos_embed_seq_len"):
            raise invalid("model", f"it generates between a first and a last frame, which is not supported; {remedy}")
        channels = self.config["in_channels"]
        if self._needs_image and channels != 2 * self._channels + self._frame_stride:
            raise invalid("model", f"its transformer reads {channels} channels, and so more than an image; {remedy}")

    def describe(self) -> pb.Capabilities:
        config = self.config
        recipe = self.recipe
        stride = self._stride
        frame_stride = self._frame_stride
        side = stride * config["patch_size"][1]
        positions = config["rope_max_seq_len"]
        served = pb.Capabilities(
            parameters=[*prompt_fields("prompt_ids"), "max_sequence_length", "guidance_scale", "num_frames", "fps"],
            remedies={"true_cfg_scale": "guidance_scale is this model's classifier-free guidance"},
            guidance=pb.Guidance(
                scale="guidance_scale", above=1, implies_negative=True, negative_prompt=recipe.negative_prompt
            ),
            frames=pb.Frames(count="num_frames", stride=frame_stride, most=(positions - 1) * frame_stride + 1),
            size_multiple=side,
            max_side=side * positions,
            latent_stride=stride,
            latent_channels=self._channels,
            channels_first=True,
            embedding_width=config["text_dim"],
            max_sequence_length=TEXT_ROWS if self._has_clip else 1024,
            scheduler_shift=self.scheduler_config.get("flow_shift", 1.0) if self._has_unipc else 0,
            defaults=pb.Request(
                height=recipe.height,
                width=recipe.width,
                num_frames=recipe.num_frames,
                fps=recipe.fps,
                num_inference_steps=recipe.steps,
                solver="unipc" if self._has_unipc else None,
                guidance_scale=recipe.guidance_scale,
                guidance_scale_2=recipe.guidance_scale_2,
                max_sequence_length=TEXT_ROWS,
            ),
        )
        of_two = ("boundary_ratio", "guidance_scale_2")
        if len(self.transformers) > 1:
            served.parameters.extend(of_two)
            served.defaults.boundary_ratio = self.index.get("boundary_ratio") or 0.0
        else:
            served.remedies.update(dict.fromkeys(of_two, "this checkpoint has one transformer, so leave it out"))
        self._describe_image(served)
        return served

    def _describe_image(self, served: pb.Capabilities) -> None:
        if self._keeps_first_frame:
            served.input_images.CopyFrom(pb.InputImages(most=1, animates=True, sizing="filling"))
            served.conditioning[FIRST_FRAME] = 0
        elif self._needs_image:
            served.input_images.CopyFrom(pb.InputImages(fewest=1, most=1, animates=True, sizing="down"))
            served.conditioning["image_latents"] = 0
        else:
            served.remedies["image"] = "this checkpoint generates from text alone, so serve an I2V or TI2V one"
            return
        served.parameters.append("image")
        if self._has_clip:
            served.conditioning["image_embeds"] = self.config["image_dim"]

    def example_prompt(self, described: pb.Capabilities) -> dict[str, Tensor]:
        prompt = super().example_prompt(described)
        if self._needs_image:
            grid = [tokens * described.size_multiple // self._stride for tokens in WARM_UP_GRID]
            prompt["image_latents"] = torch.ones(1, self._frame_stride + self._channels, 1, *grid)
        if self._has_clip:
            prompt["image_embeds"] = torch.ones(1, 5, self.config["image_dim"])
        return prompt

    @property
    def _has_unipc(self) -> bool:
        config = self.scheduler_config
        flows = config.get("use_flow_sigmas") and config.get("prediction_type") == "flow_prediction"
        usual = config.get("num_train_timesteps", 1000) == 1000 and config.get("final_sigmas_type", "zero") == "zero"
        return bool(config.get("_class_name") == "UniPCMultistepScheduler" and flows and usual)

    def euler_config(self) -> Mapping[str, Any]:
        config = {"shift": _EULER_SHIFT} if self._has_unipc else super().euler_config()
        if config is None or self.scheduler_config.get("use_dynamic_shifting"):
            remedy = (
                "use UniPCMultistepScheduler with flow sigmas, or FlowMatchEulerDiscreteScheduler, at a fixed shift"
            )
            raise invalid("model", f"its scheduler is not supported; {remedy}")
        return config

    def plain_sigmas(self, steps: int) -> Sequence[float] | None:
        return np.linspace(1, 0, steps + 1)[:-1].tolist() if self._has_unipc else None

    def unipc_config(self) -> Mapping[str, Any]:
        """A fine-tune that chose a shift of its own keeps it."""
        if self.scheduler_config.get("flow_shift") != recipes.CONVERTED_SHIFT:
            return self.scheduler_config
        return {**self.scheduler_config, "flow_shift": self.recipe.shift}

    def unipc_sigmas(self, steps: int) -> Sequence[float]:
        return np.linspace(np.float32(0.999).item(), 0, steps + 1)[:-1].tolist()

    def load_part(self, name: str, placement: Placement) -> Any:
        if name in ("vae", "image_encoder"):  # neither is accurate in bf16
            placement = dataclasses.replace(placement, dtype=torch.float32)
        return super().load_part(name, placement)

    def read_images(self, request: pb.Request, warnings: list[str]) -> list[FirstFrame]:
        if not request.image:
            return []
        (image,) = opaque_images(request, warnings)
        size = request.width, request.height
        change = "image was cropped" if self._keeps_first_frame else "image was stretched"
        sizing.warn_of_other_proportions(change, image.size, size, self.describe().size_multiple, warnings)
        if self._keeps_first_frame:
            return [FirstFrame(first_frame.cropped(image, size), frames=1)]
        for_clip = None
        if self._has_clip:
            side = self.parts["image_encoder"].config.image_size
            for_clip = first_frame.stretched(image, (side, side))
        return [FirstFrame(first_frame.stretched(image, size), request.num_frames, for_clip)]

    def encode_images(self, images: Sequence[FirstFrame], device: torch.device) -> dict[str, Tensor]:
        (frame,) = images
        latents = first_frame.encode(self.parts["vae"], frame, device)
        if self._keeps_first_frame:
            return {"first_frame": latents}
        named = {"latents": first_frame.with_mask(latents, self._frame_stride)}
        if frame.for_clip is not None:
            named["embeds"] = first_frame.clip_embeddings(self.parts["image_encoder"], frame.for_clip, device)
        return named

    def tokenize(self, prompt: Prompt) -> Tokens:
        text = None if prompt.text is None else clean(prompt.text)
        ids = prompt.tokens(self.parts["tokenizer"], self.parts["text_encoder"], prompt.max_length, "tokenizer", text)
        return Tokens(ids, prompt.max_length)

    def encode(self, tokens: Tokens, device: torch.device) -> dict[str, Tensor]:
        """The rows after the prompt's are zeros, which the transformer reads too."""
        padded = torch.tensor([tokens.ids + [0] * (tokens.rows - len(tokens.ids))], device=device)
        mask = torch.arange(tokens.rows, device=device)[None] < len(tokens.ids)
        embeds = self.parts["text_encoder"](padded, mask.long()).last_hidden_state
        return {"prompt_embeds": embeds.masked_fill(~mask[..., None], 0)}

    @classmethod
    def branches(cls, step: SampleStep) -> list[Inputs]:
        expert = SECOND if experts.takes_second(step) else FIRST
        return [step.inputs(index, prompt, expert) for index, prompt in enumerate(parameters.branches(step.prompts))]

    @classmethod
    def combine(cls, step: SampleStep, velocities: Sequence[Tensor]) -> Tensor:
        if len(velocities) == 1 or not experts.takes_second(step):
            return super().combine(step, velocities)
        scales = step.scales._replace(
            guidance_scale=step.parameters.get("guidance_scale_2", step.scales.guidance_scale)
        )
        return cls.guide(velocities[0], velocities[1], scales)

    @classmethod
    def arguments(cls, inputs: Inputs) -> dict[str, Any]:
        prompt = inputs.prompt
        latents = inputs.latents
        text = prompt["prompt_embeds"]
        # From text, the 5B's timestep for each token is the same for all, so one does for them.
        arguments = {"hidden_states": latents, "timestep": inputs.timesteps, "encoder_hidden_states": text}
        if FIRST_FRAME in prompt:
            _, _, frames, height, width = latents.shape
            tokens = height * width // _LATENTS_PER_TOKEN
            arguments["hidden_states"] = torch.cat([prompt[FIRST_FRAME], latents[:, :, 1:]], 2)
            arguments["timestep"] = F.pad(inputs.timesteps[:, None].expand(-1, (frames - 1) * tokens), (tokens, 0))
        if "image_latents" in prompt:
            arguments["hidden_states"] = torch.cat([latents, prompt["image_latents"]], 1)
        if "image_embeds" in prompt:
            arguments["encoder_hidden_states_image"] = prompt["image_embeds"]
            arguments["encoder_hidden_states"] = F.pad(text, (0, 0, 0, TEXT_ROWS - text.shape[1]))
        return arguments

    @classmethod
    def read_output(cls, output: Any, inputs: Inputs) -> Tensor:
        """A frame that is given does not move, so its velocity is 0."""
        if FIRST_FRAME not in inputs.prompt:
            return output
        return F.pad(output[:, :, 1:], (0, 0, 0, 0, 1, 0))

    def decode_frames(self, latents: Tensor, height: int, width: int) -> Iterator[Sequence[Tensor]]:
        return vae.frames(self.parts["vae"], latents)


class WanImageToVideo(Wan):
    """Diffusers' other name for a Wan checkpoint. The configs decide how it reads an image, under either name."""

    pipeline = "WanImageToVideoPipeline"


def clean(text: str) -> str:
    """The text as the model's authors clean it: plain quotes and punctuation, no HTML entities, single spaces."""
    import ftfy  # which a trainer that imports this family does not need

    unescaped = html.unescape(html.unescape(ftfy.fix_text(text)))
    return " ".join(unescaped.split())
