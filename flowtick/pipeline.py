"""What a pipeline implements: an encoder stage (`EncoderHalf`) and a denoiser stage (`DenoiserHalf`).

Methods run on the stage's one model thread, with gradients off, unless they say otherwise. To refuse a request, raise
`flowtick.errors.invalid(field, message)`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import torch

from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint
from flowtick.device.host_copy import HostCopy, stays_on_host
from flowtick.device.placement import Placement
from flowtick.errors import Error
from flowtick.media import images
from flowtick.models.base import Caption
from flowtick.options import DenoiserOptions

# The previews of a request that may wait for its reader. One that is further behind misses some.
MOST_PREVIEWS = 4


class Cache(NamedTuple):
    """A KV cache to start from, as `KVCache` in tensor.proto describes it. It is on the host."""

    tensor: torch.Tensor
    metadata: pb.KVMetadata


@dataclass(frozen=True)
class Job:
    """An admitted request: within the limits, with defaults filled in and a seed for each output."""

    request: pb.Request
    method: str = "generate"
    # The encoder stage's tensors and the caller's own embeddings, on the host.
    conditioning: Mapping[str, torch.Tensor] = field(default_factory=dict)
    # What `read_adapter` made of each of the request's adapters.
    adapters: Sequence[Any] = ()
    # The caller's `past_key_values`, or a preparer's. It stands for the prompt and for the prepare phase.
    cache: Cache | None = None


@dataclass(eq=False, kw_only=True)
class State:
    """A live request. A pipeline adds its own fields and keeps these current; the runner reads them after each call."""

    job: Job
    # Samples that could take a denoise step now. A request with none left, and nothing to prepare, is finished.
    samples: int = 0
    # What one sample's step costs of the tick's budget, with all its guidance branches.
    tokens: int = 1
    # Denoise steps that every sample has finished, of `steps`.
    step: int = 0
    steps: int = 0
    # The text generated so far. It only grows: what was sent cannot be taken back.
    text: str | None = None
    finish_reason: str = "stop"
    sigmas: Sequence[float] = ()
    sde_steps: Sequence[int] = ()
    noise_scale: float = 1.0
    warnings: list[str] = field(default_factory=list)
    # For `text_logprobs` and `return_kv`, as in the Result message.
    token_ids: list[int] = field(default_factory=list)
    token_log_probs: list[float] = field(default_factory=list)
    text_prompt_ids: Sequence[int] = ()
    kv_metadata: pb.KVMetadata | None = None
    # Set this to fail one request of a batch.
    error: Error | None = None


S = TypeVar("S", bound=State)
P = TypeVar("P")


class EncoderHalf(ABC, Generic[P]):
    """Turns a request's prompts, each a picklable value of type P, into tensors."""

    # Whether its modules' tensors never change, so that `sleep` has to copy them only once.
    constant_weights: ClassVar[bool] = False

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self.placement = placement

    def for_another_thread(self) -> Self:
        """A copy whose `prompts` may run while this one's does, so that a small request never waits for a large one.

        A tokenizer keeps its settings between calls, so the copy needs its own. By default there is no copy.
        """
        return self

    def image_memory(self, job: Job) -> tuple[int, int]:
        """The host's bytes that `prompts` takes for the job's images, and those that `encode` takes beyond them.

        It runs on any thread, and decodes nothing.
        """
        files = [*job.request.image, *filter(None, [job.request.mask_image])]
        return images.decoded_bytes([images.size_of(file, "the file") for file in files]), 0

    def caption(self, job: Job) -> Iterator[Caption] | None:
        """For a job whose prompt the model is to generate: its steps, between which other prompts are encoded.

        This runs beside the model's thread, and each step on it. The last has the text, which becomes the prompt.
        """
        return None

    @abstractmethod
    def prompts(self, job: Job, warnings: list[str]) -> dict[str, P]:
        """Check and tokenise, running no model.

        This runs on a thread beside the model's. See `for_another_thread`.

        Each key is a prefix for the names of that prompt's tensors: "" for the prompt, "negative_" for its opposite.
        Equal prompts are encoded once, so a prompt must hold everything that its tensors depend on.
        """

    @abstractmethod
    def encode(self, prompt: P) -> dict[str, torch.Tensor]:
        """One prompt's tensors. `encode` returns `prompt_embeds` [1, L, D] to callers, with a mask of ones."""

    def move(self, device: torch.device) -> None:
        """Put the weights on `device`: the host for `sleep`, and back for `wake`."""
        _move_modules(self, device)


class DenoiserHalf(ABC, Generic[S]):
    """Advances requests, each with a state of type S.

    When a batched call raises, the runner calls it again for each request alone, and fails only those that raise
    again. So `prepare_step` and `denoise_step` must change no state until nothing more can fail.
    """

    # A user's pipeline names its encoder stage here, if it has one.
    encoder: ClassVar[type[EncoderHalf[Any]] | None] = None
    # Whether it uses the encoder of the checkpoint's own family instead.
    uses_family_encoder: ClassVar[bool] = False
    # As in EncoderHalf.
    constant_weights: ClassVar[bool] = False
    # Set by `__init__`. The service fills in the names, the fingerprint and the dtype, and the gateway adds the
    # parameters that it handles itself, which `flowtick.protocol.parameters.UNIVERSAL` lists.
    capabilities: pb.Capabilities
    # The flags that change results. The replicas of a pool must agree on this.
    numerics: str = ""

    def __init__(self, checkpoint: Checkpoint, placement: Placement, options: DenoiserOptions) -> None:
        self.placement = placement

    def memory(self, job: Job) -> int:
        """The most bytes that the job's state will hold, KV caches included. May refuse the job; runs on any thread."""
        return 3 * job.request.height * job.request.width * job.request.num_outputs_per_prompt

    def working_memory(self, job: Job) -> int:
        """The most bytes beyond `memory` that decoding takes within one call, such as a VAE's activations."""
        return 0

    def bytes_per_token(self) -> int:
        """The working memory of one token of a tick, from which a GPU's token budget is set."""
        return 2**20

    def warm_up(self) -> None:
        """Do what would make the first request slow."""
        return

    @abstractmethod
    def start(self, job: Job) -> S:
        """The job's state, once the scheduler has found memory for it."""

    def prepare_steps_remaining(self, state: S) -> int:
        """The most prepare steps that the request may still take; 0 once that phase is over."""
        return 0

    def prepare_step(self, states: Sequence[S]) -> None:
        """Advance each request by one part of its prefill, or by one token."""
        raise NotImplementedError

    def denoise_step(self, batch: Sequence[tuple[S, int]]) -> Sequence[torch.Tensor]:
        """Advance that many samples of each request by one step, without waiting for the device.

        Returns a tensor for each request that is finite unless the step went wrong, such as a sum of its latents.
        """
        raise NotImplementedError

    def preview(self, state: S) -> torch.Tensor:
        """An estimate of the finished pixels, for pipelines that take `preview_every`."""
        raise NotImplementedError

    def decode_demand(self, state: S) -> tuple[int, int]:
        """How many images, or pieces of a clip, are left to decode, and what each costs of the tick's budget.

        It is first asked right after `start`, to tell a small request from a large one.
        """
        return len(state.job.request.seeds), state.tokens

    def decode_part(self, state: S, samples: int) -> bool:
        """Decode up to that many images, or pieces of a clip, ahead of `decode`, and say whether more remain."""
        return False

    def decode(self, state: S) -> dict[str, torch.Tensor]:
        """A finished request's tensors, on any device; `pixels` is [B, H, W, 3] uint8."""
        return {}

    def release(self, state: S) -> None:
        """Free what dropping the state does not. Called once for a started request, however it ends."""
        return

    def move(self, device: torch.device) -> None:
        """Put the weights on `device`: the host for `sleep`, and back for `wake`. No request is live."""
        _move_modules(self, device)

    def read_adapter(self, weights: Mapping[str, torch.Tensor], config: pb.LoraConfig) -> Any:
        """Check a LoRA, and return it as jobs will carry it. Runs on any thread."""
        raise NotImplementedError

    def read_weights(self, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Check replacements for base weights, and return them under the checkpoint's names. Runs on any thread."""
        raise NotImplementedError

    def update_weights(self, weights: Mapping[str, torch.Tensor | None]) -> None:
        """Put checked weights in place; None stands for the checkpoint's own. No request is live."""
        raise NotImplementedError

    def digests(self, names: Sequence[str], adapter: Any) -> pb.Digests:
        """For a pipeline with `numerics`: of what `read_adapter` made, or else of the base weights of these names."""
        raise NotImplementedError


def _move_modules(stage: object, device: torch.device) -> None:
    modules = [value for value in vars(stage).values() if isinstance(value, torch.nn.Module)]
    constant = getattr(stage, "constant_weights", False)
    host_copy = vars(stage).setdefault("_host_copy", HostCopy(shared=constant))
    host_copy.modules = modules
    if not constant:
        host_copy.mark_stale()
    host_copy.move(device)
    for module in modules:
        if not any(map(stays_on_host, module.parameters())):
            module.to(device)  # for one that keeps other tensors than parameters and buffers
