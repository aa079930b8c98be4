"""What SenseNova takes, and what a request asks of it."""

from denoise_svc.pipelines.sensenova_u1.sampling import EXTRA_ARGS
from flowtick import v1 as pb

_THINK_TOKENS, _TEXT_TOKENS = 1024, 512
_PARAMETERS = (
    *("prompt", "image", "think", "max_tokens", "temperature", "num_outputs_per_prompt"),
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
        pipeline="sensenova_u1",
        methods=["generate"],
        parameters=_PARAMETERS,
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
    if draws(request) and not request.think:
        return 0
    if request.HasField("max_tokens"):
        return request.max_tokens
    return _THINK_TOKENS if request.think else _TEXT_TOKENS
