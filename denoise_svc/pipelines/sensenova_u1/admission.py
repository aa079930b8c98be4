"""What SenseNova takes, and the checks that the gateway cannot make for it."""

from denoise_svc.pipelines.sensenova_u1.sampling import EXTRA_ARGS
from flowtick import v1 as pb
from flowtick.errors import invalid

_THINK_TOKENS, _TEXT_TOKENS = 1024, 512
_DRAWING = (
    *("height", "width", "num_inference_steps", "true_cfg_scale", "img_cfg_scale", "extra_args", "preview_every"),
    *("latents", "start_step", "stop_step", "return_trajectory_latents", "return_trajectory_decoded"),
)


def capabilities(side: int) -> pb.Capabilities:
    defaults = pb.Request(
        height=2048, width=2048, num_inference_steps=50, true_cfg_scale=4, img_cfg_scale=1, num_outputs_per_prompt=1
    )
    defaults.extra_args.update(EXTRA_ARGS)
    from_text = "SenseNova builds its guidance branches from text; give prompt"
    return pb.Capabilities(
        methods=["generate"],
        parameters=["prompt", "image", "think", "max_tokens", "temperature", "num_outputs_per_prompt", *_DRAWING],
        defaults=defaults,
        supports_pre_tokenized_prompt_ids=False,
        modalities=["image", "text"],
        size_multiple=side,
        latent_channels=3 * side * side,
        uses_encoder=True,
        remedies={
            **dict.fromkeys(("prompt_ids", "prompt_token_ids", "prompt_embeds"), from_text),
            "negative_prompt": "SenseNova guides away from an empty prompt; set the strength with true_cfg_scale",
            "guidance_scale": "use true_cfg_scale",
            "cfg_normalize": "use cfg_norm in extra_args",
            "sigmas": "use num_inference_steps, and timestep_shift in extra_args",
        },
    )


def draws(request: pb.Request) -> bool:
    return "text" not in request.modalities


def max_tokens(request: pb.Request) -> int:
    """The most tokens that the request writes."""
    if request.HasField("max_tokens"):
        return request.max_tokens
    return _THINK_TOKENS if request.think else 0 if draws(request) else _TEXT_TOKENS


def check_mode(request: pb.Request) -> None:
    if draws(request):
        for name in ("max_tokens", "temperature"):
            if request.HasField(name) and not request.think:
                raise invalid(name, 'applies to text; set think or modalities=["text"], or leave it unset')
    elif request.think:
        raise invalid("think", 'SenseNova thinks only before drawing; leave out think or modalities=["text"]')
    elif request.num_outputs_per_prompt > 1:
        raise invalid("num_outputs_per_prompt", "a request writes one text; send a request for each")


def idle_parameters(request: pb.Request, defaults: pb.Request) -> list[str]:
    """Warnings for what the caller set in vain."""
    if draws(request):
        weak = request.true_cfg_scale < 1 and not request.image
        return ["true_cfg_scale below 1 guides only an edit, and had no effect"] if weak else []
    names = [name for name in _DRAWING if getattr(request, name) and getattr(request, name) != getattr(defaults, name)]
    return [f"{', '.join(names)}: no effect on a request for text alone"] if names else []
