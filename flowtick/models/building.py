"""A denoiser's model is built here, in one order: it is loaded, patched, quantised, sharded or offloaded, and bound."""

from collections.abc import Callable, Iterable
from functools import partial

from torch import nn

from flowtick.checkpoint import unmapping
from flowtick.device.mesh import Mesh
from flowtick.device.placement import Placement
from flowtick.errors import invalid
from flowtick.models import patching
from flowtick.models.base import FlowModel
from flowtick.models.transformer import Transformer
from flowtick.nn import digests, numerics, offloading, quantized, sharding
from flowtick.nn.binding import BoundModel
from flowtick.nn.kernels import probe
from flowtick.nn.ops import Ops
from flowtick.nn.store import Loaded, WeightStore
from flowtick.nn.structure import Structure
from flowtick.nn.ulysses import ONE_RANK, Ulysses
from flowtick.options import DenoiserOptions
from flowtick.service.logs import log

Spread = Callable[[nn.Module, Placement], None]


def load(family: FlowModel, placement: Placement, options: DenoiserOptions, mesh: Mesh | None = None) -> WeightStore:
    """Put the transformers in the family's `parts`, and on the rank that decodes, any VAE."""
    patch = patching.load(options.patch) if options.patch else None
    spread = _spread(family, placement, options, mesh)
    others = ["vae"] if family.vae_config and (mesh is None or mesh.rank == 0) else []
    if spread is None:
        family.load([*family.transformers, *others], placement)
    loaded = {}
    for name in family.transformers:
        if spread:
            family.load([name], placement.staging())
        model = family.parts[name]
        loaded[name] = Loaded(model)
        if patch:
            loaded[name].patched = patching.apply(patch, model, placement.dtype)
        if options.quantization:
            _quantize(loaded[name], placement)
        if options.shard_weights:
            loaded[name].digests |= digests.of_model(placement.dtype, model)
        if spread:
            spread(model, placement)
            unmapping.copy_weights(model)
    if spread:
        family.load(others, placement)
    return WeightStore(
        loaded, [family.parts[name] for name in others], family.checkpoint, placement, family.fixed_tensors
    )


def bind(
    family: FlowModel, name: str, placement: Placement, options: DenoiserOptions, mesh: Mesh | None = None
) -> Transformer:
    model = family.parts[name]
    structure = Structure.of(model, family.architecture)
    if family.architecture:
        for module, change in structure.changes.items():
            log("warning", "the model runs its own, slower forward pass", module=f"{name}.{module}", change=change)
    flags = options.exact, options.eager, options.attention, options.quantization
    kernels = numerics.kernels_for(model, family.architecture, placement.device, placement.dtype, *flags)
    ranks = Ulysses(mesh.sequence) if mesh and options.sequence_parallel > 1 else ONE_RANK
    bound = BoundModel(model, structure, Ops(kernels, placement.device, placement.dtype, ranks))
    transformer = Transformer(type(family), model, bound, options.exact)
    _check_layout(transformer, bound, options)
    return transformer


def check_heads(family: FlowModel, options: DenoiserOptions) -> None:
    """From the config alone, so that it is quick."""
    ranks = options.sequence_parallel
    if ranks == 1:
        return
    if family.architecture is None:
        raise invalid("sequence_parallel", f"{family.pipeline} runs diffusers' own forward pass; use --cfg-parallel")
    heads, _ = family.architecture.heads(family.config)
    if heads % ranks:
        fitting = ", ".join(str(count) for count in range(1, heads + 1) if heads % count == 0)
        raise invalid("sequence_parallel", f"{ranks} does not divide the model's {heads} heads; use one of {fitting}")


def load_offloaded(family: FlowModel, names: Iterable[str], placement: Placement) -> None:
    """For the encoder: read each model on the host, and keep its blocks there. A VAE goes to the device whole."""
    for name in names:
        family.load([name], placement if name == "vae" else placement.staging())
        if name != "vae" and isinstance(family.parts[name], nn.Module):
            offloading.offload(family.parts[name], placement)
            unmapping.copy_weights(family.parts[name])


def _quantize(loaded: Loaded, placement: Placement) -> None:
    """A layer at a time, on the host, where the floats may still be mapped to their files."""
    layers = set(quantized.int8_layers(loaded.model))
    if not layers:
        raise invalid("quantization", "this model has no list of blocks with plain linear layers; leave it out")
    placement.host().require_room(sum(layer.weight.numel() for layer in layers) // placement.dtype.itemsize)
    for name, layer in loaded.model.named_modules(remove_duplicate=False):
        if layer in layers:
            loaded.digests[f"{name}.weight"] = digests.of(placement.dtype, layer.weight)
    for layer in layers:
        quantized.drop_floats(layer, placement.dtype)


def _place_whole(model: nn.Module, placement: Placement) -> None:
    if placement.cuda:
        placement.require_room(offloading.size(model.parameters(), placement.dtype), ["--offload"])
    nn.Module.to(model, placement.device)


def _spread(family: FlowModel, placement: Placement, options: DenoiserOptions, mesh: Mesh | None) -> Spread | None:
    """What takes a transformer on the host, and puts some of it on the device. None loads it straight there."""
    if placement.offload:
        return offloading.offload
    if mesh and options.shard_weights:
        return partial(sharding.shard, mesh=mesh)
    if options.offload_modulation and placement.cuda:
        return partial(offloading.offload_layers, endings=_modulation_layers(family))
    return _place_whole if options.quantization else None


def _modulation_layers(family: FlowModel) -> tuple[str, ...]:
    if not (family.architecture and family.architecture.modulation_layers):
        raise invalid("offload_modulation", "this model's blocks have no large modulation layers; leave it out")
    return family.architecture.modulation_layers


def _check_layout(transformer: Transformer, bound: BoundModel, options: DenoiserOptions) -> None:
    """Refuse several devices where they would not give one device's bits, or would not make the same calls."""
    if options.cfg_parallel and options.shard_weights and not (transformer.packs or options.exact):
        raise invalid("shard_weights", "with --cfg-parallel, this model needs a call for each sample; drop --no-exact")
    if options.sequence_parallel == 1:
        return
    if not (transformer.packs and bound.architecture):
        raise invalid("sequence_parallel", "this model runs its own forward pass; use --cfg-parallel")
    if not options.exact:
        return
    heads, head_dim = bound.architecture.heads(bound.model.config)
    ops = bound.ops
    kernels = ops.kernels
    sizes = heads, head_dim, heads // options.sequence_parallel
    if not (kernels.batch_invariant and probe.heads_are_independent(kernels, ops.device, ops.dtype, *sizes)):
        problem = f"the {kernels.name} kernels, with {kernels.attention_name} attention, would give other bits under it"
        raise invalid("sequence_parallel", f"{problem}; drop --eager, choose another --attention, or use --no-exact")
