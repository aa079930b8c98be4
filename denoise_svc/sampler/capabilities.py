"""What a family takes: its own parameters, and those that the sampler serves for every family."""

from flowtick import v1 as pb
from flowtick.models import FlowModel
from flowtick.protocol import parameters

_METHODS = ("generate", "rollout", "encode", "decode", "load_adapter", "update_weights")
# Listed by name, so that a new field is refused until the sampler acts on it.
_SERVED = {
    *("prompt", "prompt_embeds", "prompt_embeds_mask"),
    *("negative_prompt", "negative_prompt_embeds", "negative_prompt_embeds_mask"),
    *("height", "width", "num_inference_steps", "sigmas", "flow_shift", "solver", "num_outputs_per_prompt"),
    *("noise_level", "sde_type", "sde_window_size", "sde_window_range", "sde_steps", "sde_branches", "tail_steps"),
    *("share_initial_noise", "logprobs", "include_logprob_normalizer", "outputs"),
    *("latents", "start_step", "stop_step", "return_trajectory_latents", "return_trajectory_decoded"),
    *("adapter", "lora_scale", "adapters", "lora_scales", "preview_every"),
}
_WITH_TOKEN_IDS = {"prompt_token_ids", "prompt_mask", "negative_prompt_mask"}
_DEFAULTS = pb.Request(
    num_outputs_per_prompt=1,
    noise_level=0.7,
    sde_type="sde",
    sde_window_range=(0, 5),
    logprobs=True,
    include_logprob_normalizer=True,
    lora_scale=1.0,
)
_REMEDIES = {
    "image": "it generates from text alone",
    "img_cfg_scale": "it has no guidance towards an image",
    **dict.fromkeys(("strength", "mask_image"), "img2img and inpainting need Qwen-Image, SD3 or FLUX.1"),
    **dict.fromkeys(parameters.TEXT_GENERATION, "it generates no text: start the stack with --thinker"),
}


def of(model: FlowModel) -> pb.Capabilities:
    served = model.describe()
    # A family refuses one of the sampler's fields by giving a remedy for it.
    taken = _SERVED.difference(served.remedies).union(served.parameters)
    if "prompt_ids" in taken:
        taken |= _WITH_TOKEN_IDS
    if served.input_images.redraws:
        taken |= {"image", "strength", "mask_image"}
    if served.input_images.redraws or served.input_images.animates:
        served.remedies.setdefault("resolution", "it reads the image at the output's size, so give height or width")
    if served.input_images.sets_size:
        taken -= {"height", "width"}
    if any(f"{part}_latents" not in taken for part in model.state_parts):
        resuming = ("latents", "start_step")
        served.remedies.update(dict.fromkeys(resuming, "its state has several parts; take every step in one request"))
        taken -= set(resuming)
    if not served.HasField("guidance"):
        unguided = {name for name in taken if name.startswith(parameters.NEGATIVE)}
        served.remedies.update(dict.fromkeys(unguided, "this checkpoint is not guided, so leave it out"))
        taken -= unguided
    served.parameters[:] = [name for name in parameters.FIELDS if name in taken]
    served.pipeline = model.pipeline
    has = {"encode": "prompt_embeds" in taken, "decode": bool(model.vae_config)}
    served.methods[:] = [method for method in _METHODS if has.get(method, True)]
    served.modalities[:] = list(served.modalities) or ["image"]
    served.uses_encoder = True
    served.supports_pre_tokenized_prompt_ids = "prompt_ids" in taken
    served.defaults.MergeFrom(parameters.without(_DEFAULTS, *parameters.given(served.defaults)))
    for name, remedy in _REMEDIES.items():
        if name not in taken:
            served.remedies.setdefault(name, remedy)
    return served
