"""A student's rows under a teacher's own guidance and prompts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from flowtick.client.result import Result
from flowtick.errors import invalid, quote
from flowtick.models import Scales
from flowtick.protocol.parameters import NEGATIVE, branches
from flowtick.training import collating, wrappers
from flowtick.training.batch import Batch, Setting

_ENCODE = "give prompts=[client.encode(prompt, negative_prompt=...), ...], one for each rollout"


def as_teacher_sees(model: Any, batch: Batch, guidance: Mapping[str, Any], prompts: Sequence[Result] | None) -> Batch:
    rollouts = batch.group.tolist()
    if prompts is not None:
        if not isinstance(prompts, Sequence) or not all(isinstance(one, Result) for one in prompts):
            raise invalid("prompts", f"must be a list of results, not {quote(prompts)}; {_ENCODE}")
        if len(prompts) <= max(rollouts):
            raise invalid("prompts", f"has {len(prompts)}, and the batch has rollout {max(rollouts)}; {_ENCODE}")
    # A model that was distilled for guidance takes the scale as an input, and needs no negative prompt.
    config = getattr(wrappers.transformers(model)[0].model, "config", None)
    embedded = {"guidance_scale"} if getattr(config, "guidance_embeds", False) else set()
    changed: dict[Setting, Setting] = {}
    for setting, rollout in dict(zip(batch.settings, rollouts, strict=True)).items():
        own = setting if prompts is None else _with_prompts(setting, prompts[rollout])
        changed[setting] = _with_guidance(own, guidance, embedded)
    return dataclasses.replace(batch, settings=tuple(changed[setting] for setting in batch.settings))


def _with_prompts(setting: Setting, encoded: Result) -> Setting:
    named = branches(setting.others)[0] | collating.prompt_tensors(encoded, setting.parts)
    if "prompt_embeds" not in named:
        raise invalid("prompts", f"holds a result without prompt_embeds; {_ENCODE}")
    positive = named.pop("prompt_embeds")
    negative = named.pop(f"{NEGATIVE}prompt_embeds", None)
    return dataclasses.replace(setting, prompt_embeds=positive, negative_prompt_embeds=negative, others=named)


def _with_guidance(setting: Setting, guidance: Mapping[str, Any], embedded: set[str]) -> Setting:
    known = embedded | {name for name in setting.parameters if "guidance" in name or "cfg" in name}
    for name, value in guidance.items():
        if name not in known:
            raise invalid("guidance", f"has {quote(name)}, and this model takes {', '.join(sorted(known))}")
        if name not in embedded and value > 1 and setting.negative_prompt_embeds is None:
            raise invalid("guidance", f"has {name}={value:g}, and the rows have no negative prompt; {_ENCODE}")
    scales = {name: value for name, value in guidance.items() if name in Scales._fields}
    return dataclasses.replace(setting, parameters={**setting.parameters, **guidance}, **scales)
