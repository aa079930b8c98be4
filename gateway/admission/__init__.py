"""The one check that every request passes, before any stage works on it."""

from dataclasses import dataclass

import grpc

from flowtick import v1 as pb
from flowtick.errors import Error, invalid
from flowtick.options import Limits
from flowtick.protocol.parameters import (
    EMBEDDINGS,
    TEXT_GENERATION,
    Role,
    given,
    stops_early,
    wants_caption,
    with_role,
    without,
)
from gateway.admission import caches, decoding, defaults, fields, guidance, images, prompts, sampling


@dataclass(frozen=True)
class Admitted:
    job: pb.Job
    warnings: list[str]
    # The job that rewrites the prompt first.
    thought: pb.Job | None = None
    # Whether the thinker answers the job, in place of a denoiser.
    for_thinker: bool = False

    @property
    def needs_weights(self) -> bool:
        """Whether adapters and weight updates bear on it."""
        return self.job.method != "encode" and not self.for_thinker


def admit(
    method: str, request: pb.Request, pipeline: pb.Capabilities, thinker: pb.Capabilities | None, limits: Limits
) -> Admitted:
    """Check a request against the stages that it will meet, and fill in its defaults."""
    fields.check_known(request)
    if thinker and _thinks_by_default(method, request, pipeline):
        request = without(request)
        request.think = True
    # The thinker sees no images or caches: a pipeline that reads them generates its own text.
    own = (request.image and "think" in pipeline.parameters) or request.HasField("past_key_values")
    if thinker is None or method in ("encode", "decode") or own:
        return _admit(method, request, pipeline, limits)
    if method == "generate" and request.modalities == ["text"]:
        answer = _admit(method, request, thinker, limits)
        return Admitted(answer.job, answer.warnings, for_thinker=True)
    if not request.think and "think" in pipeline.parameters:
        return _admit(method, request, pipeline, limits)
    writing = {name: getattr(request, name) for name in TEXT_GENERATION if request.HasField(name)}  # type: ignore[arg-type]
    for_image = _admit(method, without(request, *TEXT_GENERATION), pipeline, limits)
    if not request.think:
        return Admitted(for_image.job, for_image.warnings + fields.idle_text_generation(request))
    if not request.HasField("prompt"):
        raise invalid("think", "the thinker rewrites text; give the prompt as `prompt`")
    rewrite = pb.Request(prompt=request.prompt, modalities=["text"], seed=for_image.job.request.seeds[0], **writing)
    return Admitted(for_image.job, for_image.warnings, _admit("generate", rewrite, thinker, limits).job)


def with_server_defaults(
    server_defaults: pb.Request, pipeline: pb.Capabilities, thinker: pb.Capabilities | None, limits: Limits
) -> tuple[pb.Capabilities, pb.Capabilities | None]:
    """Both stages' capabilities with the values of `--default` in them. Raises if a stage does not take those."""
    if not given(server_defaults):
        return pipeline, thinker
    if thinker is None:
        return _with_defaults(server_defaults, pipeline, limits), None
    of_pipeline = without(server_defaults, *TEXT_GENERATION)
    of_thinker = without(server_defaults, *given(of_pipeline), "think")
    pipeline = _with_defaults(of_pipeline, pipeline, limits)
    pipeline.server_defaults.CopyFrom(server_defaults)
    return pipeline, _with_defaults(of_thinker, thinker, limits)


def _with_defaults(server_defaults: pb.Request, capabilities: pb.Capabilities, limits: Limits) -> pb.Capabilities:
    method = "rollout" if "rollout" in capabilities.methods else "generate"
    replaced = defaults.replaced(capabilities, server_defaults)
    try:
        fields.check_supported(method, server_defaults, capabilities)
        fields.check_ranges(server_defaults, capabilities, limits)
        sampling.infer_counts(without(server_defaults), limits)
        sampling.check_size(replaced.defaults, capabilities, limits)
        sampling.check_schedule(replaced.defaults)
    except Error as error:
        raise Error(f"default: {error}", grpc.StatusCode.FAILED_PRECONDITION, "default") from None
    return replaced


def _thinks_by_default(method: str, request: pb.Request, pipeline: pb.Capabilities) -> bool:
    """The thinker rewrites only a text prompt, for an image."""
    asks = request.HasField("think") or "text" in request.modalities
    return pipeline.server_defaults.think and not asks and method in ("generate", "rollout") and bool(request.prompt)


def _admit(method: str, asked: pb.Request, capabilities: pb.Capabilities, limits: Limits) -> Admitted:
    warnings = []
    if idle := fields.idle(asked, capabilities):
        warnings += [f"{name} has no effect on this model; {capabilities.remedies[name]}" for name in idle]
        asked = without(asked, *idle)
    fields.check_supported(method, asked, capabilities)
    fields.check_ranges(asked, capabilities, limits)
    sizes = images.measure(asked, capabilities, limits)
    warnings += images.profile_warnings(asked)
    asked, of_cache = caches.check(asked, capabilities)
    warnings += of_cache
    job = pb.Job(method=method, request=without(asked, *EMBEDDINGS))
    request = job.request
    if method == "decode":
        decoding.check(request, capabilities, limits)
        return Admitted(job, warnings)
    sampling.infer_counts(request, limits)
    images.check(method, asked, capabilities)
    if method != "encode":
        images.fill_size(request, sizes, capabilities)
    defaults.fill(method, request, capabilities)
    fields.check_ranges(request, capabilities, limits)  # a default, or a count that was inferred, may pass a limit too
    images.check_filled(request, sizes, capabilities, limits)
    prompts.check(asked, job, capabilities, limits)
    if asked.HasField("use_en_prompt") and not wants_caption(request):
        warnings.append("use_en_prompt has no effect beside a prompt: it is the language of the model's own caption")
    if method == "encode":
        return Admitted(job, warnings)
    sampling.draw_seeds(request)
    sampling.check_seeds(asked)
    if request.modalities == ["text"]:
        if request.num_outputs_per_prompt > 1:
            raise invalid("num_outputs_per_prompt", "text comes one answer at a time; send a request for each")
        idle = [name for name in given(asked) if name in (*with_role(Role.IMAGE), "preview_every")]
        return Admitted(job, [f"{name} has no effect on text alone" for name in idle])
    if stops_early(request) and capabilities.latent_channels:  # its images would be noise
        request.output_type = "latent"
    sampling.check(method, request, capabilities, limits)
    if not request.think:
        warnings += fields.idle_text_generation(asked)
    guided, of_guidance = guidance.resolve(asked, job, capabilities)
    warnings += sampling.idle_settings(method, asked, request, guided)
    return Admitted(job, warnings + of_guidance)
