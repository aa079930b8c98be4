"""Whether a request is guided. It is decided here alone: a job is guided if it has a negative prompt."""

from flowtick import v1 as pb
from flowtick.protocol.parameters import NEGATIVE, PROMPTS, has_negative

# For a pipeline that declares no rule.
_USUAL = pb.Guidance(scale="true_cfg_scale", above=1)


def resolve(asked: pb.Request, job: pb.Job, capabilities: pb.Capabilities) -> tuple[bool, list[str]]:
    """Give the job a negative prompt, or take it away. Returns whether it is guided, and warnings."""
    request = job.request
    declared = capabilities.HasField("guidance")
    if not declared and not ("negative_prompt" in capabilities.parameters and request.HasField("true_cfg_scale")):
        return False, []
    rule = capabilities.guidance if declared else _USUAL
    if "guidance_scale_2" in capabilities.parameters and not request.HasField("guidance_scale_2"):
        request.guidance_scale_2 = request.guidance_scale
    if request.guidance_scale_2 > rule.above:  # the second transformer may be guided alone
        request.guidance_scale = max(request.guidance_scale, rule.above)
    elif max(getattr(request, rule.scale), request.audio_guidance_scale) <= rule.above:
        _drop_negative(job, text_too=declared)
        if has_negative(asked):
            return False, [f"the negative prompt has no effect unless {rule.scale} is above {rule.above:g}"]
        return False, []
    if has_negative(asked) or has_negative(request):
        return True, []
    if job.method == "generate" and rule.HasField("negative_prompt"):
        request.negative_prompt = rule.negative_prompt
        return True, []
    if rule.implies_negative:
        request.negative_prompt = ""
        return True, []
    setattr(request, rule.scale, rule.above)  # so that the result says what ran
    if getattr(asked, rule.scale) > rule.above:
        return False, [f'{rule.scale} has no effect without a negative prompt; give negative_prompt=""']
    return False, []


def _drop_negative(job: pb.Job, text_too: bool) -> None:
    for name in PROMPTS:
        if name.startswith(NEGATIVE):
            job.conditioning.pop(name, None)
            if text_too:
                job.request.ClearField(name)  # type: ignore[arg-type]
