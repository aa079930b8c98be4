"""LTX-2 and 2.3: a clip with its sound, from text or from a first frame.

A state has the clip's latents, [C, F, h, w], and the sound's, [C, L, bins]. Both are normalised.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint
from flowtick.device.placement import Placement
from flowtick.errors import invalid
from flowtick.media import sizing
from flowtick.models.base import FlowModel, opaque_images, prompt_fields
from flowtick.models.inputs import Inputs, SampleStep
from flowtick.models.ltx2 import decoders, first_frame, guidance, recipes
from flowtick.models.ltx2.transformer import Ltx2Transformer
from flowtick.models.prompt import Prompt
from flowtick.protocol import parameters
from flowtick.protocol.parameters import FIRST_FRAME

_TEXT_ROWS = 1024
# The audio VAE shrinks time and frequency by this.
_AUDIO_STRIDE = 4
_STG_BLOCKS = "spatio_temporal_guidance_blocks"


class Tokens(NamedTuple):
    ids: list[int]
    rows: int


def video_tokens(latents: Tensor) -> Tensor:
    """[..., C, F, h, w] as the transformer reads it: [..., tokens, C]."""
    return latents.flatten(-3).mT


def audio_tokens(latents: Tensor) -> Tensor:
    """[..., C, L, bins] as the transformer reads it: [..., L, C · bins]."""
    return latents.transpose(-3, -2).flatten(-2)


class Ltx2(FlowModel):
    pipeline = "LTX2Pipeline"
    architecture = Ltx2Transformer
    encoder_parts = ("tokenizer", "text_encoder", "connectors", "vae")
    audio_decoders = ("audio_vae", "vocoder")
    state_parts = ("audio",)
    decodes_whole_clips = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._audio_config = checkpoint.part_config("audio_vae")
        self._connectors = checkpoint.part_config("connectors")
        self._check_release()

    def _check_release(self) -> None:
        vae = self.vae_config
        has_own_decoder = vae.get("_class_name") != "AutoencoderKLLTX2Video" or vae.get("timestep_conditioning")
        if has_own_decoder or any(vae["decoder_inject_noise"]):
            problem = "its video decoder takes a timestep or noise, as LTX-2.5's own does, which is not supported"
            raise invalid("model", f"{problem}; give LTX-2 or 2.3")
        if self.checkpoint.part_config("text_encoder").get("model_type", "").startswith("gemma4"):
            raise invalid("model", "LTX-2.5, with its duration head, is not supported; give LTX-2 or 2.3")
        if not self._connectors.get("video_connector_num_learnable_registers"):
            raise invalid("model", "its connectors have no registers to put in the padding's place; give LTX-2 or 2.3")

    def describe(self) -> pb.Capabilities:
        config, audio = self.config, self._audio_config
        vocoder = self.checkpoint.part_config("vocoder")
        frame_stride, stride, _ = config["vae_scale_factors"]
        widths = config["cross_attention_dim"], config["audio_cross_attention_dim"]
        if config.get("use_prompt_embeddings", True):
            widths = config["caption_channels"], config["caption_channels"]
        defaults = recipes.defaults(config, self.scheduler_config)
        defaults.max_sequence_length = _TEXT_ROWS
        return pb.Capabilities(
            parameters=[
                *prompt_fields("prompt_ids", "audio_prompt_embeds"),
                *("max_sequence_length", "num_frames", "fps", "image", "audio_latents", _STG_BLOCKS, *recipes.SCALES),
            ],
            remedies={"true_cfg_scale": "guidance_scale and audio_guidance_scale are this model's"},
            guidance=pb.Guidance(
                scale="guidance_scale", above=1, implies_negative=True, negative_prompt=recipes.NEGATIVE_PROMPT
            ),
            frames=pb.Frames(count="num_frames", stride=frame_stride),
            audio=pb.Audio(
                sample_rate=vocoder["output_sampling_rate"],
                channels=vocoder["out_channels"],
                latents_per_second=audio["sample_rate"] / audio["mel_hop_length"] / _AUDIO_STRIDE,
                latent_channels=audio["latent_channels"],
                latent_bins=audio["mel_bins"] // _AUDIO_STRIDE,
            ),
            input_images=pb.InputImages(most=1, animates=True, sizing="filling"),
            conditioning={"audio_prompt_embeds": widths[1], FIRST_FRAME: 0},
            size_multiple=stride,
            latent_channels=config["in_channels"],
            channels_first=True,
            embedding_width=widths[0],
            max_sequence_length=_TEXT_ROWS,
            blocks=config["num_layers"],
            defaults=defaults,
        )

    def example_prompt(self, described: pb.Capabilities) -> dict[str, Tensor]:
        audio = torch.ones(1, 5, described.conditioning["audio_prompt_embeds"])
        return super().example_prompt(described) | {"audio_prompt_embeds": audio}

    def load_part(self, name: str, placement: Placement) -> Any:
        if name in self.audio_decoders:  # the vocoder's long chain of convolutions is not accurate in bf16
            placement = dataclasses.replace(placement, dtype=torch.float32)
        part = super().load_part(name, placement)
        return part.model.language_model if name == "text_encoder" else part

    def read_images(self, request: pb.Request, warnings: list[str]) -> list[np.ndarray]:
        size = request.width, request.height
        frames = []
        for image in opaque_images(request, warnings):
            sizing.warn_of_other_proportions(
                "image was cropped", image.size, size, self.describe().size_multiple, warnings
            )
            frames.append(first_frame.pixels(image, size))
        return frames

    def encode_images(self, images: Sequence[np.ndarray], device: torch.device) -> dict[str, Tensor]:
        return {"first_frame": first_frame.encode(self.parts["vae"], images[0], device)}

    def tokenize(self, prompt: Prompt) -> Tokens:
        rows = prompt.max_length
        registers = self._connectors["video_connector_num_learnable_registers"]
        if rest := rows % registers:
            near = " or ".join(str(size) for size in (rows - rest, rows - rest + registers) if size)
            raise invalid(
                "max_sequence_length", f"{rows} is not a multiple of the model's {registers} registers; use {near}"
            )
        text = None if prompt.text is None else prompt.text.strip()
        return Tokens(prompt.tokens(self.parts["tokenizer"], self.parts["text_encoder"], rows, "the model", text), rows)

    def encode(self, tokens: Tokens, device: torch.device) -> dict[str, Tensor]:
        """The connectors read every layer's states. They put learnt registers in the padding's place, so the text
        encoder is spared that.
        """
        count = len(tokens.ids)
        states = self.parts["text_encoder"](
            torch.tensor([tokens.ids], device=device), output_hidden_states=True, use_cache=False
        )
        padded = F.pad(torch.stack(states.hidden_states, -1), (0, 0, 0, 0, tokens.rows - count, 0))
        mask = torch.arange(tokens.rows, device=device)[None] >= tokens.rows - count
        video, audio, _ = self.parts["connectors"](padded, mask.long(), padding_side="left")
        return {"prompt_embeds": video, "audio_prompt_embeds": audio}

    def part_shape(self, name: str, request: pb.Request) -> tuple[int, ...]:
        return parameters.audio_shape(self.describe(), request)

    def mu(self, tokens: int, steps: int) -> float:
        return super().mu(recipes.SHIFT_TOKENS, steps)

    def most_branches(self, request: pb.Request, prompts: Mapping[str, Tensor]) -> int:
        return len(guidance.running(parameters.settings(request), prompts)) if prompts else 1

    @classmethod
    def branches(cls, step: SampleStep) -> list[Inputs]:
        prompts = parameters.branches(step.prompts)
        options: dict[Any, dict[str, Any]] = {
            guidance.PERTURBED: {_STG_BLOCKS: tuple(step.parameters[_STG_BLOCKS])},
            guidance.ISOLATED: {"isolate_modalities": True},
        }
        rows = []
        for branch in guidance.running(step.parameters, step.prompts):
            prompt = int(branch == guidance.UNPROMPTED)
            own = {"fps": step.parameters["fps"], **options.get(branch, {})}
            rows.append(dataclasses.replace(step.inputs(prompt, prompts[prompt]), options=own))
        return rows

    @classmethod
    def combine(cls, step: SampleStep, velocities: Sequence[Tensor]) -> Tensor:
        return guidance.combine(step, velocities)

    @classmethod
    def arguments(cls, inputs: Inputs) -> dict[str, Any]:
        latents, audio = inputs.latents, inputs.parts["audio"]
        _, _, frames, rows, columns = latents.shape
        timestep = inputs.timesteps
        if FIRST_FRAME in inputs.prompt:
            latents = torch.cat([inputs.prompt[FIRST_FRAME], latents[:, :, 1:]], 2)
            timestep = F.pad(timestep[:, None].expand(-1, (frames - 1) * rows * columns), (rows * columns, 0))
        return {
            "hidden_states": video_tokens(latents),
            "audio_hidden_states": audio_tokens(audio),
            "encoder_hidden_states": inputs.prompt["prompt_embeds"],
            "audio_encoder_hidden_states": inputs.prompt["audio_prompt_embeds"],
            **{"timestep": timestep, "audio_timestep": inputs.timesteps, "sigma": inputs.timesteps},
            **{"num_frames": frames, "height": rows, "width": columns, "audio_num_frames": audio.shape[2]},
            "use_cross_timestep": True,
            **inputs.options,
        }

    @classmethod
    def velocity(cls, transformer: Any, inputs: Inputs) -> Any:
        if _STG_BLOCKS in inputs.options and not any(vars(one).get("perturbed_attn") for one in transformer.modules()):
            remedy = 'set "perturbed_attn": true in the transformer\'s config.json, which changes no weight'
            raise invalid("model", f"runs diffusers' own forward, which would leave out stg_scale; {remedy}")
        return cls.read_output(transformer(**cls.arguments(inputs), return_dict=False), inputs)

    @classmethod
    def read_output(cls, output: Any, inputs: Inputs) -> dict[str, Tensor]:
        """A frame that is given does not move, so its velocity is 0."""
        video, audio = output
        video = video.mT.unflatten(2, inputs.latents.shape[2:])
        if FIRST_FRAME in inputs.prompt:
            video = F.pad(video[:, :, 1:], (0, 0, 0, 0, 1, 0))
        return {"": video, "audio": audio.unflatten(2, (inputs.parts["audio"].shape[1], -1)).transpose(1, 2)}

    def decode_frames(self, latents: Tensor, height: int, width: int) -> Iterator[Sequence[Tensor]]:
        return decoders.frames(self.parts["vae"], latents)

    def decode_audio(self, latents: Tensor) -> Iterator[Sequence[Tensor]]:
        return decoders.sound(self.parts["audio_vae"], self.parts["vocoder"], latents)


class Ltx2ImageToVideo(Ltx2):
    """Diffusers' other name for the same checkpoint."""

    pipeline = "LTX2ImageToVideoPipeline"
