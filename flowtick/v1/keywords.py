"""The keywords of a request. `make stubs` writes this file from request.proto."""

from typing import Any, TypedDict


class GenerateKeywords(TypedDict, total=False):
    prompt_ids: Any
    """Token IDs, already templated. (repeated int64)"""
    prompt_token_ids: Any
    """Token IDs handed over by an earlier stage, already templated. (repeated int64)"""
    prompt_mask: Any
    """1 for each token ID to keep and 0 for each to remove. (repeated int64)"""
    prompt_embeds: Any
    """Embeddings, [L, D] or [1, L, D], as Encode returns them. (Tensor)"""
    prompt_embeds_mask: Any
    """Ones, then zeros: [L] or [1, L]. (Tensor)"""
    pooled_prompt_embeds: Any
    """Beside prompt_embeds, for a model that also reads one vector for the whole prompt: [D] or [1, D]. (Tensor)"""
    t5_prompt_ids: Any
    """T5's token IDs, for a model whose prompt_ids are CLIP's. (repeated int64)"""
    negative_prompt: Any
    """Text. "" is a negative prompt too. Unset, generate uses the one that the model's authors use. (string)"""
    negative_prompt_ids: Any
    """(repeated int64)"""
    negative_prompt_mask: Any
    """(repeated int64)"""
    negative_prompt_embeds: Any
    """(Tensor)"""
    negative_prompt_embeds_mask: Any
    """(Tensor)"""
    negative_pooled_prompt_embeds: Any
    """(Tensor)"""
    negative_t5_prompt_ids: Any
    """(repeated int64)"""
    max_sequence_length: Any
    """Rows of embeddings to keep. A longer text is cut, with a warning; longer embeddings are refused. (int32)"""
    cache_salt: Any
    """Requests share cached embeddings only when their salts are equal. (string)"""
    height: Any
    """Height in pixels. (int32)"""
    width: Any
    """Width in pixels. (int32)"""
    num_inference_steps: Any
    """Steps in the schedule. (int32)"""
    sigmas: Any
    """The schedule before the model's shift: falling values in (0, 1]. (repeated double)"""
    flow_shift: Any
    """A fixed shift of the schedule, in place of the checkpoint's. (double)"""
    solver: Any
    """"euler"; "dpm2" for DPM-Solver++ on the steps after the last noisy one; or "unipc", if the checkpoint has it. (string)"""
    true_cfg_scale: Any
    """Classifier-free guidance, which runs above 1. A rollout needs a negative prompt for it. (double)"""
    cfg_normalize: Any
    """Rescale the guided velocity to the norm of the positive one. (bool)"""
    guidance_scale: Any
    """The pipeline's own guidance scale, where it has one. (double)"""
    num_outputs_per_prompt: Any
    """Outputs in the group. (int32)"""
    seed: Any
    """Output 0's seed, from which the others are derived. Drawn at random when unset. (int64)"""
    seeds: Any
    """One seed for each output, in place of seed. (repeated int64)"""
    output_type: Any
    """"png", "jpeg", "webp" or "mp4" (Image events), "pil" or "np" (the pixels tensor), or "latent" (the latents tensor). (string)"""
    metadata: Any
    """Put the prompt and the settings into each image or clip file, where anyone who gets the file can read them. (bool)"""
    strength: Any
    """How much of `image` to change: the share of the schedule that runs, above 0 and up to 1. With a mask, 1 by default. (double)"""
    mask_image: Any
    """An image file that is white where `image` is inpainted, and black or transparent where it is kept. (bytes)"""
    num_frames: Any
    """Frames in a clip. (int32)"""
    fps: Any
    """The frames per second at which a clip plays. (int32)"""
    guidance_scale_2: Any
    """guidance_scale for the second of two transformers. Unset, it follows a guidance_scale that is given. (double)"""
    boundary_ratio: Any
    """The second of two transformers takes the steps whose sigma is below this. (double)"""
    audio_prompt_embeds: Any
    """Beside prompt_embeds: the embeddings that the sound reads, in the same form, as Encode returns them. (Tensor)"""
    negative_audio_prompt_embeds: Any
    """(Tensor)"""
    stg_scale: Any
    """Spatio-temporal guidance: away from a pass that skips self-attention in some blocks. 0 turns it off. (double)"""
    spatio_temporal_guidance_blocks: Any
    """Those blocks, counted from 0. (repeated int32)"""
    modality_scale: Any
    """Modality guidance: away from a pass in which the video and the sound do not attend to each other. 1 turns it off. (double)"""
    guidance_rescale: Any
    """How far the guided prediction is scaled back to the deviation of the unguided one, from 0 to 1. (double)"""
    audio_guidance_scale: Any
    """guidance_scale for the sound. (double)"""
    audio_stg_scale: Any
    """stg_scale for the sound. (double)"""
    audio_modality_scale: Any
    """modality_scale for the sound. (double)"""
    audio_guidance_rescale: Any
    """guidance_rescale for the sound. (double)"""
    audio_latents: Any
    """Beside latents: the sound's, as a result holds them. (Tensor)"""
    layers: Any
    """How many RGBA layers to split `image` into. (int32)"""
    use_en_prompt: Any
    """Without a prompt, have the model describe `image` in English, rather than in Chinese. (bool)"""
    latents: Any
    """Latents to start from: [B or 1, ...], as a result holds them. (Tensor)"""
    start_step: Any
    """The first step to run. (int32)"""
    stop_step: Any
    """The step to stop before. A request that stops early returns its latents in place of images. (int32)"""
    return_trajectory_latents: Any
    """Return the state before the first step and after each. (bool)"""
    return_trajectory_decoded: Any
    """Return those states as pixels. (bool)"""
    return_kv: Any
    """Stop after the prepare phase, and return its text and its KV cache. (bool)"""
    past_key_values: Any
    """Such a cache, to generate from in place of a prompt: a result's past_key_values tensor and its kv_metadata. (KVCache)"""
    think: Any
    """Have the model, or the stack's thinker, generate text before the image. (bool)"""
    modalities: Any
    """["image"], or ["text"] for text alone. (repeated string)"""
    max_tokens: Any
    """The most tokens to generate. (int32)"""
    temperature: Any
    """Sampling temperature; unset or 0 is greedy. (double)"""
    text_logprobs: Any
    """Return the tokens that were generated, and their log-probs. (bool)"""
    image: Any
    """Input images, each a PNG, JPEG, WebP, AVIF, HEIC, TIFF, BMP or GIF file. (repeated bytes)"""
    resolution: Any
    """The side of a square with the area at which an editing model reads each `image`. It also sets the default output size. (int32)"""
    img_cfg_scale: Any
    """Guidance towards the input image. (double)"""
    adapter: Any
    """The name of a loaded adapter. "" asks for none, on a server that has a default adapter. (string)"""
    lora_scale: Any
    """The adapter's strength. (double)"""
    adapters: Any
    """Several adapters, in place of adapter. Python takes them as a list in adapter too. (repeated string)"""
    lora_scales: Any
    """One strength for each of adapters. Python takes them as a list in lora_scale too. (repeated double)"""
    adapter_version: Any
    """Run on this version of the adapter, as LoadAdapter returned it, or fail with FAILED_PRECONDITION. (int64)"""
    adapter_versions: Any
    """One version for each of adapters. Python takes them as a list in adapter_version too. (repeated int64)"""
    timeout: Any
    """Seconds after which the request fails with DEADLINE_EXCEEDED. (double)"""
    extra_args: Any
    """The pipeline's own parameters, listed in Capabilities.defaults.extra_args. (google.protobuf.Struct)"""
    progress: Any
    """Send Progress events (the default). (bool)"""
    preview_every: Any
    """Send a Preview of each output after every so many steps. (int32)"""
    priority: Any
    """Lower runs first; the default is 0. No request is starved. (int32)"""
    tag: Any
    """A label by which AbortAll picks requests. (string)"""


class RolloutKeywords(GenerateKeywords, total=False):
    noise_level: Any
    """The noise level of the window's steps. (double)"""
    sde_type: Any
    """"sde", "cps" or "dance_sde". (string)"""
    sde_window_size: Any
    """Steps in the window, whose start is drawn. Unset, the window is every step but the last. (int32)"""
    sde_window_range: Any
    """With sde_window_size: two numbers, low and high. The window lies within steps [low, high). (repeated int32)"""
    sde_steps: Any
    """The window's steps, rising, in place of sde_window_size and sde_window_range. (repeated int32)"""
    share_initial_noise: Any
    """Start every output from output 0's latents. (bool)"""
    logprobs: Any
    """Compute log-probs. (bool)"""
    include_logprob_normalizer: Any
    """Keep the Gaussian density's constant term in the log-probs. (bool)"""
    outputs: Any
    """The names of the tensors to send. Empty sends all but latents, all_means, all_stds and all_velocities. (repeated string)"""
    tail_steps: Any
    """Take only this many steps after the window. (int32)"""
    sde_branches: Any
    """A tree: how many children each step of the window makes. The outputs are its leaves. (repeated int32)"""
