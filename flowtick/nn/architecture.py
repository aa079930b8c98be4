"""Our forward pass for a transformer: over the packed tokens of all its samples, and a plain loop over its blocks."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from flowtick.errors import invalid
from flowtick.nn import embeddings
from flowtick.nn.adapters import Applied, LoraSpans, lora_spans
from flowtick.nn.layers import Layers
from flowtick.nn.ops import Ops
from flowtick.nn.streams import Stream
from flowtick.nn.takeover import Task

# Takes a block's layers and its input tensors, and returns a new tensor or a tuple of them.
BlockFunction = Callable[..., Any]


@dataclass
class Sample:
    """One sequence's inputs, without a batch's dimension or any padding."""

    latents: Tensor
    timestep: Tensor
    text: Tensor  # [tokens, width]
    # The family's other inputs, such as a pooled prompt or the positions of the latents.
    others: dict[str, Any] = field(default_factory=dict)
    # A denoiser's: its adapters, and where the pass may keep what stays the same from step to step.
    lora: Applied = ()
    cache: dict[Any, Any] | None = None


class Architecture(ABC):
    """Our forward pass for one of diffusers' transformer classes. An instance is one pass."""

    # The name of that class.
    model_class: ClassVar[str]
    # The keys of its config that this code accounts for. A model that sets another runs its own forward.
    config_keys: ClassVar[str]
    # False if this is the model's only forward pass, so that a modified model cannot run.
    has_own_forward: ClassVar[bool] = True
    # Whether the model takes its timesteps in fp32, whatever its own dtype.
    takes_fp32_timesteps: ClassVar[bool] = False
    # How the names of the blocks' modulation layers end, if those are large enough for --offload-modulation.
    modulation_layers: ClassVar[tuple[str, ...]] = ()

    def __init__(self, ops: Ops, model: Layers, samples: Sequence[Sample]) -> None:
        self.ops = ops
        self.model = model
        self.samples = samples
        self.config = model.config
        self.adapters = [sample.lora for sample in samples]
        # Of a table, which has a row for each sample.
        self.loras = lora_spans(self.adapters, [1] * len(samples))

    @classmethod
    def stock_class(cls) -> Any:
        """None if the installed diffusers is too old to have it."""
        return getattr(importlib.import_module("diffusers"), cls.model_class, None)

    @classmethod
    def supports(cls, config: Mapping[str, Any]) -> bool:
        """False for a variant that this code does not cover, which then runs on diffusers' own forward."""
        return True

    @classmethod
    def heads(cls, config: Mapping[str, Any]) -> tuple[int, int]:
        """How many attention heads the model has, and their size."""
        return config["num_attention_heads"], config["attention_head_dim"]

    @classmethod
    def cached_per_token(cls, config: Mapping[str, Any]) -> int:
        """The numbers that a sample's `cache` holds for each token of its prompt and its input images."""
        heads, head_dim = cls.heads(config)
        return heads * head_dim

    @classmethod
    @abstractmethod
    def miniature(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """What makes the config that of a tiny model with heads of the same size, and random arguments for it.

        Binding runs both forward passes on that, and so notices a diffusers that computes something else.
        """

    @classmethod
    @abstractmethod
    def samples_of(cls, **arguments: Any) -> list[Sample]:
        """The samples in one call of diffusers' forward. The method's parameters are those of it that we cover."""

    @classmethod  # noqa: B027
    def check(cls, config: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        """Refuse a trainer's own call that this pass would misread. This may wait for the device."""

    @classmethod
    def batched(cls, outputs: Sequence[Tensor]) -> Any:
        """The samples' outputs, as diffusers' forward returns them."""
        return torch.stack(list(outputs))

    @classmethod
    def returned(cls, output: Any, return_dict: bool) -> Any:
        """What `batched` made, in the form that diffusers' forward gives it."""
        from diffusers.models.modeling_outputs import Transformer2DModelOutput

        return Transformer2DModelOutput(sample=output) if return_dict else (output,)

    @abstractmethod
    def forward(self) -> Sequence[Tensor]:
        """Each sample's output."""

    def run(self) -> Sequence[Tensor]:
        with torch.autocast(self.ops.device.type, enabled=False), self.ops.kernels.settings():
            return self.forward()

    def blocks(self, layers: Sequence[Layers], function: BlockFunction) -> list[Callable[..., Any]]:
        """`function` for each of these blocks, inside any sharding, offloading and checkpointing that the block has."""
        return [partial(self._run_block, function, block) for block in layers]

    def stream(self, lengths: Sequence[int], rope: Tensor | None = None, rows: np.ndarray | None = None) -> Stream:
        return Stream(self.ops, self.adapters, lengths, rope, rows)

    def stream_at(
        self, positions: Sequence[np.ndarray], axes: Sequence[int], theta: float, rows: np.ndarray | None = None
    ) -> Stream:
        """A stream whose tokens have these positions for RoPE: [tokens, axes] for each sample."""
        rope = embeddings.rope(self.ops.upload(np.concatenate(positions)), axes, theta)
        return self.stream([len(own) for own in positions], rope, rows)

    def each(self, name: str) -> list[Any]:
        return [sample.others[name] for sample in self.samples]

    def timesteps(self) -> Tensor:
        return torch.stack([sample.timestep for sample in self.samples])

    def embedded(
        self, embed: Callable[[Tensor, LoraSpans], Tensor], inputs: Sequence[Tensor], adapters: Sequence[Applied]
    ) -> Sequence[Tensor]:
        """Each of the inputs through an embedder, in one call."""
        lengths = [len(own) for own in inputs]
        return embed(torch.cat(list(inputs)).to(self.ops.dtype), lora_spans(adapters, lengths)).split(lengths)

    def embedded_texts(
        self, embed: Callable[[Tensor, LoraSpans], Tensor], others: Sequence[Tensor] = (), name: str = "text"
    ) -> list[Tensor]:
        """Each prompt through its embedder, which a request then skips at its later steps.

        A family with a second form of the prompt gives those as `others`, with a name.
        """
        caches = [{} if sample.cache is None else sample.cache for sample in self.samples]
        new = [index for index, cache in enumerate(caches) if name not in cache]
        if new:
            texts = [others[index] if others else self.samples[index].text for index in new]
            found = self.embedded(embed, texts, [self.adapters[index] for index in new])
            for index, text in zip(new, found, strict=True):
                caches[index][name] = text.clone()  # a view would hold the other requests' too
        return [cache[name] for cache in caches]

    def _run_block(self, function: BlockFunction, block: Layers, *tensors: Tensor) -> Any:
        checkpoints = torch.is_grad_enabled() and self.model.gradient_checkpointing
        if not (checkpoints or block.has_call_of_its_own):
            return function(block, *tensors)
        call = partial(self._under_settings, function, block)
        if block.has_call_of_its_own:
            call = partial(block.module, Task(call))
        return self.model._gradient_checkpointing_func(call, *tensors) if checkpoints else call(*tensors)

    def _under_settings(self, function: BlockFunction, block: Layers, *tensors: Tensor) -> Any:
        """Checkpointing runs a block again during the backward pass, outside `run`."""
        with self.ops.kernels.settings():
            return function(block, *tensors)


def unpadded(embeds: Tensor, mask: Tensor | None) -> list[Tensor]:
    """Each sample's rows of [N, L, D]. Reading the mask waits for the device, so a denoiser never passes one."""
    if mask is None:
        return list(embeds)
    kept = mask.bool().cpu()
    lengths = kept.sum(1)
    if not torch.equal(kept, torch.arange(kept.shape[1]) < lengths[:, None]):
        raise invalid("encoder_hidden_states_mask", "must be ones and then zeros; pad the prompts on the right")
    return [rows[:length] for rows, length in zip(embeds, lengths.tolist(), strict=True)]


def require(arguments: Mapping[str, Any], name: str, needed: object) -> None:
    """For `check`: an argument that the model needs must be there, and one that it has no layers for must not."""
    if needed and arguments.get(name) is None:
        raise invalid(name, "is missing, and this model needs it; pass what a rollout does")
    if not needed and arguments.get(name) is not None:
        raise invalid(name, "is given, and this model has no layers for it; leave it out")
