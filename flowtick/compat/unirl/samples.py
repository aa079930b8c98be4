"""UniRL's `Sample` as rollout requests, and their results as the part that it trains on."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from unirl.sde.noise import derive_denoise_step_seed
from unirl.types.noise_recipe import NoiseRecipe
from unirl.types.segments.latent import LatentSegment

from flowtick import v1 as pb
from flowtick.client.result import Result
from flowtick.compat.unirl import ltx2
from flowtick.compat.unirl.families import Family, Tensors
from flowtick.errors import invalid, quote
from flowtick.models.ltx2 import audio_tokens
from flowtick.protocol.parameters import IMAGE
from flowtick.sde import part_name

_SDE_TYPES = {"flow": "sde", "cps": "cps", "dance": "dance_sde"}
_UNSUPPORTED = ("taylor_cache_interval", "taylor_cache_order", "distilled_guidance_scale", "strength")
# A result's tensors that have one shape for all the prompts of a sample.
_STATES = ("latents", "all_latents", "all_next_latents")
_OF_OUTPUTS = ("pixels", "audio", "all_log_probs", *_STATES, *(part_name(name, "audio") for name in _STATES))


def sde_type(strategy: Any) -> str:
    name = getattr(strategy, "canonical_name", None)
    if name not in _SDE_TYPES:
        remedy = "give the pipeline's FlowSDEStrategy, CPSSDEStrategy or DanceSDEStrategy"
        raise invalid("strategy", f"{quote(name or strategy)} is not supported; {remedy}")
    return _SDE_TYPES[name]


def shared_keywords(family: Family, params: Any, kind: str) -> dict[str, Any]:
    """What the sample's requests have in common. `params` has its sigmas, and `kind` is the engine's SDE type."""
    for name in _UNSUPPORTED:
        if getattr(params, name) is not None:
            raise invalid(name, "is not supported by flowtick's engine; leave it unset")
    if params.sampler_kwargs:
        raise invalid("sampler_kwargs", f"{quote(list(params.sampler_kwargs))} are not supported; leave them out")
    if params.sde_strategy is not None and sde_type(params.sde_strategy) != kind:
        raise invalid("sde_strategy", "differs from the engine's strategy; give both the pipeline's")
    outputs = ["pixels", "latents", *family.outputs(params)]
    keywords = family.keywords(params) | {
        "height": params.height,
        "width": params.width,
        "sigmas": family.sigmas(params)[:-1].tolist(),
        "flow_shift": 1.0,  # UniRL has shifted them
        "output_type": "np",
    }
    steps = _noisy_steps(params)
    if not steps:
        return keywords | {"noise_level": 0.0, "logprobs": False, "sde_steps": [0], "outputs": outputs}
    outputs += ["all_latents", "all_log_probs"]
    if steps[-1] - steps[0] >= len(steps):
        outputs.append("all_next_latents")
    return keywords | {"noise_level": params.eta, "sde_type": kind, "sde_steps": steps, "outputs": outputs}


def as_served(family: Family, keywords: dict[str, Any], has_image: bool, served: pb.Capabilities) -> dict[str, Any]:
    """The keywords for this checkpoint, which may be distilled, and may read an image in several ways."""
    keywords = dict(keywords)
    if family.scale not in served.parameters and keywords.pop(family.scale) > family.guided_above:
        raise invalid("guidance_scale", f"asks for guidance, which {served.model} does not take; set it to 1")
    if not has_image:
        return keywords
    of_image = [name for name in served.conditioning if name.startswith(IMAGE)]
    if "image_latents" not in of_image:
        raise invalid("sample", f"has an image, which UniRL's trainer does not give to {served.model}; leave it out")
    return keywords | {"outputs": [*keywords["outputs"], *of_image]}


def groups(family: Family, sample: Any) -> list[dict[str, Any]]:
    """One request for each prompt, with UniRL's own initial noise and a seed for each of its samples."""
    inputs = sample.conditioning()
    kinds = [type(value).__name__ for value in inputs]
    if kinds not in (["Texts"], ["Texts", "Images"]):
        takes = "flowtick's engine takes one text prompt, and at most one image"
        raise invalid("sample", f"is conditioned on {quote(kinds)}; {takes}")
    images = inputs[1].to_list() if len(inputs) > 1 else None
    part = sample.parts[-1]
    params = part.sampling_params
    recipe = NoiseRecipe.from_sample(sample)
    noise = recipe.resolve()
    others = {} if noise is None else family.other_noise(recipe, params)
    requests = []
    for _, members in itertools.groupby(range(part.batch_size), part.group_ids.__getitem__):
        rows = list(members)
        request = {"prompt": inputs[0].texts[rows[0]], "num_outputs_per_prompt": len(rows)}
        if images:
            request["image"] = family.input_image(images[rows[0]].to_pil(), params)
        if params.seed is not None:
            request["seeds"] = [derive_denoise_step_seed(params.seed, 0, part.sample_ids[row]) % 2**32 for row in rows]
        if noise is not None:
            request["latents"] = torch.stack([family.initial_latents(noise[row], params) for row in rows])
            request |= {name: tensor[rows] for name, tensor in others.items()}
        elif params.init_same_noise:
            request["share_initial_noise"] = True
        requests.append(request)
    return requests


def filled(family: Family, part: Any, prompts: Sequence[str], results: Sequence[Result], kind: str) -> Any:
    """The part with its images or clips, its trajectories and its conditions."""
    params = part.sampling_params
    each = [_for_each_output(result) for result in results]
    of_groups = [family.conditions(tensors, prompt, params) for tensors, prompt in zip(each, prompts, strict=True)]
    conditions = {name: first.concat([group[name] for group in of_groups]) for name, first in of_groups[0].items()}
    tensors = {name: torch.cat([one[name] for one in each]) for name in _OF_OUTPUTS if name in each[0]}
    primitives = family.primitives(tensors["pixels"].movedim(-1, -3) / 255)
    media = {"primitives": primitives}
    if "audio" in tensors:
        primitives["audio"] = ltx2.sounds(tensors["audio"])
        media["primitive_metadata"] = {"audio": {"sample_rate": results[0].audio_sample_rate}}
    return part.fill(segment=_segment(family, params, tensors, kind), conditions=conditions, **media)


def _for_each_output(result: Result) -> Tensors:
    """An input image's tensors are sent once for the group."""
    tensors = result.torch()
    for name, tensor in tensors.items():
        if name.startswith(IMAGE):
            tensors[name] = tensor.expand(len(result.seeds), *tensor.shape[1:])
    return tensors


def _noisy_steps(params: Any) -> list[int]:
    if params.eta == 0:
        return []
    return sorted(set(params.sde_indices or []))


def _states(params: Any, tensors: Tensors, part: str) -> dict[int, Tensor]:
    """Those on each side of every noisy step, and the last. They stay in fp32, as the log-probs need."""
    last, before, after = (tensors.get(part_name(name, part)) for name in _STATES)
    states = {}
    for slot, step in enumerate(_noisy_steps(params)):
        assert before is not None
        states[step] = before[:, slot]
        states[step + 1] = before[:, slot + 1] if after is None else after[:, slot]
    assert last is not None
    return states | {len(params.sigmas) - 1: last}


def _segment(family: Family, params: Any, tensors: Tensors, kind: str) -> Any:
    steps = _noisy_steps(params)
    states = _states(params, tensors, "")
    stacked = torch.stack(list(states.values()), 1)  # [samples, states, ...]
    theirs = torch.stack([family.state(latents, params) for latents in stacked.flatten(0, 1)])
    audio = None
    if "audio_latents" in tensors:
        audio = audio_tokens(torch.stack(list(_states(params, tensors, "audio").values()), 1))
    return LatentSegment(
        latents=theirs.unflatten(0, stacked.shape[:2]),
        aux_latents=audio,
        indices=torch.tensor(list(states)),
        sigmas=family.sigmas(params),
        sde_logp=family.log_probs(tensors["all_log_probs"], params, kind) if steps else None,
        sde_indices=torch.tensor(steps) if steps else None,
    )
