"""Many sequences in one pass of a transformers model, through its attention interface."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from flowtick.device.placement import Placement
from flowtick.nn import kernels
from flowtick.nn.kv_cache import PART_TOKENS, KVCache, Span, activate, attend, passes

_ATTENTION = "flowtick_packed"
# A bound on working memory: the tick's budget does not count prefills.
_PASS_TOKENS = 4096
_PROBES = ([5, 3, 8, 4, 9, 6], [7, 4, 3])


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or any(options.get(name) is not None for name in ("softcap", "s_aux")):
        raise NotImplementedError("the model's attention takes more than a scale and a window")
    scale = options.get("scaling")
    window = options.get("sliding_window")
    return attend(options["spans"], module.layer_idx, query, key, value, scale, window), None


AttentionInterface.register(_ATTENTION, _attention)


def _linear(chosen: kernels.Kernels, layer: Any, x: torch.Tensor) -> torch.Tensor:
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    return chosen.matmul(x.reshape(-1, x.shape[-1]), weight, layer.bias).view(*x.shape[:-1], -1)


class SpanActivation(torch.nn.Module):
    def __init__(self, function: torch.nn.Module, spans: list[Span]) -> None:
        super().__init__()
        self.function = function
        self.spans = spans

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return activate(self.function, x, self.spans)


class Packed:
    part_tokens = PART_TOKENS

    def __init__(self, model: Any, placement: Placement) -> None:
        self.model = model
        self.placement = placement
        self.pass_tokens = 0 if placement.deterministic else _PASS_TOKENS
        # The running pass's, for the activations, to which transformers hands no arguments.
        self.spans: list[Span] = []
        self.shared_ids: list[int] = []
        self.shared = KVCache(0)

    @classmethod
    def convert(cls, model: Any, placement: Placement, eager: bool = False) -> "Packed | None":
        """Take the model over, or leave it as it was if packing would change its results."""
        if not _only_attention_mixes_tokens(model):
            return None
        packed = cls(model, placement)
        stock_attention = model.config._attn_implementation
        expected = [model(torch.tensor([ids], device=placement.device)).logits[0, -1] for ids in _PROBES]
        model.set_attn_implementation(_ATTENTION)
        if not packed._gives(torch.stack(expected).float()):
            model.set_attn_implementation(stock_attention)
            return None
        if not placement.cuda and placement.dtype == torch.float32:
            packed._make_rows_independent(kernels.choose(placement.device, placement.dtype, eager=eager))
        return packed

    def _gives(self, expected: torch.Tensor) -> bool:
        caches = [KVCache(len(ids)) for ids in _PROBES]
        try:
            self.logits([(cache, ids, 0, 2) for cache, ids in zip(caches, _PROBES, strict=True)])
            found = self.logits([(cache, ids, 2, len(ids)) for cache, ids in zip(caches, _PROBES, strict=True)])
        except (NotImplementedError, AttributeError, KeyError, TypeError, RuntimeError):
            return False
        tolerance = 1e-3 if self.placement.dtype == torch.float32 else 0.1
        return bool((torch.stack(found) - expected).norm() <= tolerance * expected.norm())

    def _make_rows_independent(self, chosen: kernels.Kernels) -> None:
        if not chosen.batch_invariant:
            self.pass_tokens = 0
            return
        for name, module in list(self.model.named_modules()):
            if type(module) in (torch.nn.Linear, Conv1D):
                module.forward = partial(_linear, chosen, module)
            elif type(module).__module__ in ("transformers.activations", "torch.nn.modules.activation"):
                self.model.set_submodule(name, SpanActivation(module, self.spans))

    def share(self, ids: list[int]) -> None:
        """Prefill, once, tokens with which many prompts begin."""
        self.shared_ids = ids
        self.shared = KVCache(len(ids))
        self.logits([(self.shared, ids, 0, len(ids))])

    def open(self, ids: list[int], capacity: int) -> tuple[KVCache, int]:
        """A prompt's cache, and how many of its tokens are in it already."""
        cache = KVCache(capacity)
        known = len(self.shared_ids)
        if len(ids) <= known or ids[:known] != self.shared_ids:
            return cache, 0
        for layer, stored in self.shared.layers.items():
            cache.write(layer, 0, *(tensor.to(self.placement.device) for tensor in stored))
        return cache, known

    def logits(self, feeds: Sequence[tuple[KVCache, list[int], int, int]]) -> list[torch.Tensor]:
        """For each (cache, ids, start, end), the logits after `ids[start:end]`."""
        runs = passes([end - start for *_, start, end in feeds], self.pass_tokens)
        return [row for run in runs for row in self._pass(feeds[run])]

    def _pass(self, feeds: Sequence[tuple[KVCache, list[int], int, int]]) -> torch.Tensor:
        tokens = [(ids[index], index) for _, ids, start, end in feeds for index in range(start, end)]
        input_ids, positions = self.placement.upload(torch.tensor(tokens).T.contiguous()).split(1)
        last = self.placement.upload(torch.tensor(list(accumulate(end - start for *_, start, end in feeds))) - 1)
        self.spans[:] = [Span(cache, start, end - start) for cache, _, start, end in feeds]
        try:
            output = self.model(
                input_ids, position_ids=positions, use_cache=False, logits_to_keep=last, spans=self.spans
            )
        finally:
            self.spans.clear()
        return output.logits[0].float()


def _only_attention_mixes_tokens(model: Any) -> bool:
    """False for recurrent layers, experts, chunked attention, and RoPE that depends on the longest sequence."""
    config = model.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", ""))
    plain = (torch.nn.Linear, Conv1D, torch.nn.Embedding)
    return (
        model.is_backend_compatible()
        and not any(kind in rope for kind in ("dynamic", "longrope"))
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and all(isinstance(m, plain) for m in model.modules() if any(p.ndim > 1 for p in m.parameters(recurse=False)))
    )
