"""What a family of flow models describes. All else, from windows and trees to LoRAs, is written once for them all."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from flowtick import sde
from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint, parts
from flowtick.device.placement import Placement, upload
from flowtick.media import images as files
from flowtick.models.inputs import Inputs, SampleStep, Scales
from flowtick.models.prompt import Prompt
from flowtick.nn.architecture import Architecture
from flowtick.nn.kernels import Kernels
from flowtick.protocol import parameters

# The rows and columns of tokens in the sample that a denoiser warms up on. It has one frame.
WARM_UP_GRID = (4, 3)
# The GPUs of one machine.
_MOST_RANKS = 8


class Caption(NamedTuple):
    tokens: int
    most_tokens: int
    # None until it is whole.
    text: str | None = None


class FlowModel(ABC):
    """Subclass this, and serve it with `--pipeline module:Class`.

    A trainer has no checkpoint, so the methods that it calls too, from `branches` to `guide`, are class methods.
    """

    # The name in capabilities and results, by which the trainer kit finds this class.
    pipeline: ClassVar[str] = ""
    # Whether `velocity` can take prompts of several lengths in one call.
    takes_padding: ClassVar[bool] = False
    # Our forward pass for its transformer, if there is one. Without it, each sample has a call of diffusers' own.
    architecture: ClassVar[type[Architecture] | None] = None
    # The module of the denoiser's `pipelines` package that runs it, if the plain sampler cannot.
    served_by: ClassVar[str | None] = None
    # The components that the encoder loads. The denoiser loads the transformers and "vae".
    encoder_parts: Sequence[str] = ("tokenizer", "text_encoder")
    # "transformer", and "transformer_2" if the checkpoint has a second.
    transformers: Sequence[str] = ("transformer",)
    # The names of the state's parts beside the latents that become pixels, such as "audio".
    state_parts: ClassVar[tuple[str, ...]] = ()
    # For a family with sound: the components that `decode_audio` needs.
    audio_decoders: ClassVar[tuple[str, ...]] = ()
    # Whether each piece of `decode_frames` works on all of a clip's frames, as in a VAE that is not causal.
    decodes_whole_clips: ClassVar[bool] = False
    # How the names start of the transformer's tensors that the encoder reads too, which no update may change.
    fixed_tensors: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        cls.pipeline = vars(cls).get("pipeline") or cls.__name__

    def __init__(self, checkpoint: Checkpoint) -> None:
        """Reads configs, and no weights."""
        self.checkpoint = checkpoint
        self.config = checkpoint.config("transformer/config.json")
        self.vae_config = checkpoint.config("vae/config.json")
        self.scheduler_config = checkpoint.config("scheduler/scheduler_config.json")
        # The components that this stage has loaded, by name.
        self.parts: dict[str, Any] = {}

    @abstractmethod
    def describe(self) -> pb.Capabilities:
        """The latents' layout, the embeddings' widths, the rule for guidance, and its authors' defaults.

        `parameters` lists only the family's own, such as its scales: the sampler adds those that it serves for all.
        """

    def euler_config(self) -> Mapping[str, Any] | None:
        """Of the scheduler that gives Euler's steps their sigmas. None if the sampler cannot serve the checkpoint."""
        config = self.scheduler_config
        altered = config.get("invert_sigmas") or config.get("stochastic_sampling")
        usual = config.get("num_train_timesteps", 1000) == 1000
        is_euler = config.get("_class_name") == "FlowMatchEulerDiscreteScheduler"
        return config if is_euler and usual and not altered else None

    def example_prompt(self, described: pb.Capabilities) -> dict[str, Tensor]:
        """Tensors in the shapes that `encode` makes, for the denoiser to warm up on. By default, with no image."""
        prompt = {"prompt_embeds": torch.ones(1, 5, described.embedding_width)}
        for name, width in described.conditioning.items():
            if not name.startswith(parameters.IMAGE):
                prompt[name] = torch.ones(1, width)
        return prompt

    def load(self, names: Iterable[str], placement: Placement) -> None:
        names = list(names)
        parts.check_all(self.checkpoint, names)
        count = sum(self.count_parameters(name) for name in names)
        placement.require_room(count, self._flags_that_fit(names, count, placement))
        for name in names:
            self.parts[name] = self.load_part(name, placement)
            parts.adopt(self.checkpoint, name, self.parts[name])

    def _flags_that_fit(self, names: Sequence[str], parameters: int, placement: Placement) -> list[str]:
        flags = ["--offload, which keeps the blocks in host memory"]
        if not (self.architecture and "transformer" in names):
            return flags
        flags.insert(0, "--quantization int8, which halves a 16-bit transformer")
        heads, _ = self.architecture.heads(self.config)
        # A third of a GPU is left to the blocks that are gathered, and to the requests.
        fewest = 1.5 * parameters * placement.dtype.itemsize / max(placement.free_bytes(), 1)
        for ranks in range(2, _MOST_RANKS + 1):
            if ranks >= fewest and heads % ranks == 0:
                return [*flags, f"--sequence-parallel {ranks} --shard-weights, on {ranks} GPUs"]
        return flags

    def count_parameters(self, name: str) -> int:
        return self.checkpoint.parameters(name) if parts.has_weights(self.checkpoint, name) else 0

    def load_part(self, name: str, placement: Placement) -> Any:
        return parts.load(self.checkpoint, name, placement)

    def prepare_vae(self, kernels: Kernels) -> None:  # noqa: B027
        """Called once in a denoiser, which only decodes: a chance to drop the VAE's encoder, or to speed it up."""

    def prompts(self, request: pb.Request, images: Sequence[Any], warnings: list[str]) -> dict[str, Prompt]:
        """The request's prompts, by the prefix that their tensors' names get."""
        sides = {prefix: Prompt.of(request, prefix, warnings, images) for prefix in ("", parameters.NEGATIVE)}
        return {prefix: prompt for prefix, prompt in sides.items() if prompt}

    def read_images(self, request: pb.Request, warnings: list[str]) -> Sequence[Any]:
        """The input images, for `Prompt.images` and `encode_images`. Equal ones, pickled, are encoded once."""
        return ()

    def caption(self, images: Sequence[Any], request: pb.Request, device: torch.device) -> Iterator[Caption]:
        """For a family that `captions`: the prompt that it generates for itself, so far, after each token."""
        raise NotImplementedError

    def encode_images(self, images: Sequence[Any], device: torch.device) -> dict[str, Tensor]:
        """Tensors that both prompts share, each [1, ...]. Everywhere else, "image_" precedes each name."""
        return {}

    @abstractmethod
    def tokenize(self, prompt: Prompt) -> Any:
        """All that `encode` needs, as a picklable value: equal ones are encoded once. Runs no model."""

    @abstractmethod
    def encode(self, tokens: Any, device: torch.device) -> dict[str, Tensor]:
        """A prompt's named tensors, each [1, ...]: `prompt_embeds`, and those in its capabilities' `conditioning`."""

    def noise(self, generator: torch.Generator, shape: tuple[int, ...], height: int, width: int) -> Tensor:
        """One sample's initial latents, of that shape, read from the generator as the stock pipeline reads it."""
        return torch.randn(shape, generator=generator)

    def part_shape(self, name: str, request: pb.Request) -> tuple[int, ...]:
        """Of one sample's part, for a family with `state_parts`. It has at least two dimensions."""
        raise NotImplementedError

    def noise_scale(self, height: int, width: int) -> float:
        """The deviation of the noise that the flow starts from. A window's noise is scaled with it."""
        return 1.0

    def own_sigmas(self, request: pb.Request) -> Tensor | None:
        """The whole schedule, shifted and with its final 0, for a family that has no scheduler of diffusers'."""
        return None

    def encode_source(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """For a family that takes img2img: the mean and std of an image's latents, scaled, each [C, H, W].

        `pixels` is [3, H, W], from -1 to 1. By default, the VAE is an `AutoencoderKL`.
        """
        vae = self.parts["vae"]
        gaussian = vae.encode(pixels[None].to(vae.dtype)).latent_dist
        mean = gaussian.mean[0].float() - (vae.config.shift_factor or 0)
        return mean * vae.config.scaling_factor, gaussian.std[0].float() * vae.config.scaling_factor

    def as_sample(self, latents: Tensor) -> Tensor:
        """The VAE's [C, H, W] in a sample's shape."""
        return latents

    def plain_sigmas(self, steps: int) -> Sequence[float] | None:
        """The schedule before its shift. None leaves it to the scheduler."""
        return np.linspace(1, 1 / steps, steps).tolist()

    def unipc_config(self) -> Mapping[str, Any]:
        """For a family with the solver "unipc": the config of diffusers' scheduler for it."""
        return self.scheduler_config

    def unipc_sigmas(self, steps: int) -> Sequence[float] | None:
        """That solver's schedule before its shift. None leaves it to the scheduler."""
        return None

    def mu(self, tokens: int, steps: int) -> float:
        """The dynamic shift for one image of so many tokens, if the checkpoint's scheduler has one."""
        config = self.scheduler_config
        fewest = config.get("base_image_seq_len", 256)
        most = config.get("max_image_seq_len", 4096)
        slope = (config.get("max_shift", 1.15) - config.get("base_shift", 0.5)) / (most - fewest)
        return tokens * slope + (config.get("base_shift", 0.5) - slope * fewest)

    def most_branches(self, request: pb.Request, prompts: Mapping[str, Tensor]) -> int:
        """Of any of the request's steps, by which the scheduler counts a step's cost."""
        return len(parameters.branches(prompts))

    @classmethod
    def branches(cls, step: SampleStep) -> list[Inputs]:
        """The calls that a sample's step needs. By default, one for its prompt and one for any negative prompt."""
        return [step.inputs(index, prompt) for index, prompt in enumerate(parameters.branches(step.prompts))]

    @classmethod
    def combine(cls, step: SampleStep, velocities: Sequence[Tensor]) -> Tensor:
        """The sample's velocity from those of its branches, in fp32."""
        return velocities[0] if len(velocities) == 1 else cls.guide(velocities[0], velocities[1], step.scales)

    @classmethod
    def calls_by_arguments(cls) -> bool:
        """False if a subclass has put a `velocity` of its own in the place of the family's `arguments`."""
        owner = next(kind for kind in cls.__mro__ if vars(kind).keys() & {"arguments", "velocity"})
        return owner is not FlowModel and "arguments" in vars(owner)

    @classmethod
    def velocity(cls, transformer: Any, inputs: Inputs) -> Any:
        """d(latents)/dσ, in the latents' shape. σ is 1 at noise, and 0 at the image.

        With `state_parts`, it is a dict of each part's, in which "" is the latents'.
        Override either this or `arguments`. With `arguments`, samples of any shapes can share a call.
        """
        return cls.read_output(transformer(**cls.arguments(inputs), return_dict=False)[0], inputs)

    @classmethod
    def arguments(cls, inputs: Inputs) -> dict[str, Any]:
        """The keywords of the transformer's call."""
        raise NotImplementedError(f"{cls.__name__} must define velocity or arguments")

    @classmethod
    def read_output(cls, output: Any, inputs: Inputs) -> Any:
        """The velocity in that call's output."""
        return output

    @classmethod
    def guide(cls, positive: Tensor, negative: Tensor, scales: Scales) -> Tensor:
        """Classifier-free guidance, for the default `combine`."""
        return sde.guide(positive, negative, scales.guidance_scale, normalize=False)

    def decode(self, latents: Tensor, height: int, width: int) -> Tensor:
        """One sample as [3, H, W], from -1 to 1. By default, latents are an `AutoencoderKL`'s own, scaled."""
        vae = self.parts["vae"]
        scaled = latents[None].to(vae.dtype) / vae.config.scaling_factor + (vae.config.shift_factor or 0)
        return vae.decode(scaled).sample[0]

    def decode_frames(self, latents: Tensor, height: int, width: int) -> Iterator[Sequence[Tensor]]:
        """One sample's images, as `decode` gives one, a few or none at a time: other requests run in between."""
        yield [self.decode(latents, height, width)]

    def decode_audio(self, latents: Tensor) -> Iterator[Sequence[Tensor]]:
        """A sample's "audio" part as a waveform, [channels, samples], which the last piece holds alone."""
        raise NotImplementedError

    @property
    def vae_stride(self) -> int:
        """Of an `AutoencoderKL`."""
        return 2 ** (len(self.vae_config["block_out_channels"]) - 1)


def prompt_fields(*names: str) -> list[str]:
    """Those fields, and their twins for the negative prompt."""
    twins = (parameters.NEGATIVE + name for name in names)
    return [*names, *(twin for twin in twins if twin in parameters.TABLE)]


def img2img(strength: float) -> pb.InputImages:
    """The rule of a family that takes `strength` and `mask_image`, with its default strength."""
    return pb.InputImages(most=1, redraws=True, defaults=pb.Request(strength=strength))


def opaque_images(request: pb.Request, warnings: list[str]) -> list[Image.Image]:
    """The request's input images in RGB."""
    named = {f"image {index}": file for index, file in enumerate(request.image)}
    return [files.opaque(files.decode(file, name), name, warnings) for name, file in named.items()]


def as_pixels(image: Image.Image) -> Tensor:
    """[C, H, W], from -1 to 1."""
    return torch.tensor(np.atleast_3d(np.asarray(image))).permute(2, 0, 1) / 255 * 2 - 1


def reference_latents(inputs: Inputs) -> tuple[Tensor, list[Sequence[int]]]:
    """For an editing model: the sample's tokens followed by any input images', and the rows and columns of each."""
    if "image_latents" not in inputs.prompt:
        return inputs.latents, [inputs.grid()]
    latents = torch.cat([inputs.latents, inputs.prompt["image_latents"]], 1)
    return latents, [inputs.grid(), *inputs.prompt["image_grids"][0].tolist()]


def denormalised(vae: Any, latents: Tensor) -> Tensor:
    """[..., C, F, H, W] as a VAE of Wan's kind takes them."""
    statistics = torch.tensor([vae.config["latents_mean"], vae.config["latents_std"]], dtype=latents.dtype)
    mean, std = upload(statistics, latents.device)[..., None, None, None]
    return latents * std + mean


def pack(latents: Tensor) -> Tensor:
    """[C, H, W] as 2×2 patches: [H/2 · W/2, 4·C]."""
    channels, height, width = latents.shape
    patches = latents.view(channels, height // 2, 2, width // 2, 2)
    return patches.permute(1, 3, 0, 2, 4).reshape(-1, 4 * channels)


def unpack(latents: Tensor, rows: int, columns: int) -> Tensor:
    """The opposite of `pack`, for so many patches."""
    return latents.reshape(rows, columns, -1, 2, 2).permute(2, 0, 3, 1, 4).reshape(-1, 2 * rows, 2 * columns)
