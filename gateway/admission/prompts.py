"""The prompts in each of their forms. What needs a tokenizer is the encoder's to check."""

from collections.abc import Sequence

import numpy as np

from flowtick import v1 as pb
from flowtick.errors import invalid
from flowtick.options import Limits
from flowtick.protocol import tensors
from flowtick.protocol.parameters import NEGATIVE, given

_MAX_SALT_BYTES = 1024


def check(asked: pb.Request, job: pb.Job, capabilities: pb.Capabilities, limits: Limits) -> None:
    """Check what was asked, and put the caller's own embeddings into the job's conditioning."""
    present = given(asked)
    for side in ("prompt", "negative_prompt"):
        all_forms = (side, f"{side}_ids", f"{side}_token_ids", f"{side}_embeds")
        forms = [name for name in all_forms if name in present]
        if len(forms) > 1:
            raise invalid(forms[1], f"was given with {forms[0]}; give the prompt in one form")
        if not forms and side == "prompt" and capabilities.input_images.captions:
            job.request.prompt = ""
        elif not forms and side == "prompt" and "past_key_values" not in present:
            offered = [name for name in all_forms if name in capabilities.parameters]
            raise invalid("prompt", f"is missing; give {' or '.join(offered)}")
        form = forms[0] if forms else ""
        if f"{side}_mask" in present and not form.endswith("_ids"):
            raise invalid(f"{side}_mask", f"masks token IDs; give {side}_ids too, or leave it out")
        if f"{side}_embeds_mask" in present and not form.endswith("_embeds"):
            raise invalid(f"{side}_embeds_mask", f"masks embeddings; give {side}_embeds too, or leave it out")
        prefix = side.removesuffix("prompt")
        _check_t5_ids(prefix, form, asked, capabilities, limits)
        pooled = f"{prefix}pooled_prompt_embeds"
        of_audio = f"{prefix}audio_prompt_embeds"
        for name in (pooled, of_audio):
            if name in present and not form.endswith("_embeds"):
                raise invalid(name, f"goes with {side}_embeds; give that too, or leave it out")
        if form.endswith("_embeds"):
            embeds = _embeddings(form, asked, capabilities, job.request.max_sequence_length)
            job.conditioning[form].CopyFrom(tensors.encode(embeds))
            if pooled in capabilities.parameters:
                width = capabilities.conditioning["pooled_prompt_embeds"]
                job.conditioning[pooled].CopyFrom(tensors.encode(_pooled(pooled, asked, width)))
            if of_audio in capabilities.parameters:
                width = capabilities.conditioning["audio_prompt_embeds"]
                job.conditioning[of_audio].CopyFrom(
                    tensors.encode(_for_audio(of_audio, form, asked, embeds.shape[1], width))
                )
        elif form:
            _check_tokens_or_text(form, getattr(asked, f"{side}_mask"), asked, limits)
    if len(asked.cache_salt.encode()) > _MAX_SALT_BYTES:
        raise invalid("cache_salt", f"is over {_MAX_SALT_BYTES} bytes; give a shorter one, such as its hash")


def _check_t5_ids(prefix: str, form: str, asked: pb.Request, capabilities: pb.Capabilities, limits: Limits) -> None:
    name = f"{prefix}t5_prompt_ids"
    if getattr(asked, name):
        if not form.endswith("_ids"):
            raise invalid(name, f"goes with CLIP's token IDs; give {prefix}prompt_ids too, or leave it out")
        _check_tokens_or_text(name, (), asked, limits)
    elif form.endswith("_ids") and name in capabilities.parameters:
        raise invalid(name, f"is missing; {form} are CLIP's, and this model reads T5's too: give both, or text")


def _check_tokens_or_text(form: str, mask: Sequence[int], asked: pb.Request, limits: Limits) -> None:
    value = getattr(asked, form)
    size = len(value.encode()) if isinstance(value, str) else 4 * len(value)
    if size > limits.max_prompt_bytes:
        remedy = "shorten it, or raise --max-prompt-bytes"
        raise invalid(form, f"is {size} bytes, over the limit of {limits.max_prompt_bytes}; {remedy}")
    if mask and (len(mask) != len(value) or not set(mask) <= {0, 1}):
        mask_name = "negative_prompt_mask" if form.startswith(NEGATIVE) else "prompt_mask"
        raise invalid(mask_name, f"must hold a 0 or a 1 for each of the {len(value)} token IDs")


def finite_floats(name: str, tensor: pb.Tensor) -> np.ndarray:
    """A caller's tensor. Models compute in fp32 at most, so fp64, which a Python list is, becomes that."""
    array = tensors.decode(tensor, name)
    if tensor.dtype not in tensors.FLOATS:
        raise invalid(name, f"has dtype {tensor.dtype}; give floating-point numbers")
    with np.errstate(over="ignore", invalid="ignore"):
        array = array.astype(np.float32) if tensor.dtype == "float64" else array
        if not np.isfinite(array).all():
            raise invalid(name, "holds NaN or infinity; give finite numbers")
    return array


def _pooled(name: str, asked: pb.Request, width: int) -> np.ndarray:
    """[1, D]."""
    if name not in given(asked):
        raise invalid(name, "is missing; this model needs it beside the embeddings, and encode returns it")
    pooled = finite_floats(name, getattr(asked, name))
    if pooled.shape not in ((width,), (1, width)):
        raise invalid(name, f"has shape {list(pooled.shape)}; give one prompt's, as [{width}] or [1, {width}]")
    return pooled.reshape(1, width)


def _for_audio(name: str, form: str, asked: pb.Request, kept: int, width: int) -> np.ndarray:
    """[1, kept, D]. The prompt's mask holds for these rows too."""
    if name not in given(asked):
        raise invalid(name, "is missing; this model needs it beside the embeddings, and encode returns it")
    embeds = finite_floats(name, getattr(asked, name))
    rows = getattr(asked, form).shape[-2]
    if embeds.shape not in ((rows, width), (1, rows, width)):
        raise invalid(name, f"has shape {list(embeds.shape)}; give as many rows as {form} has, as [1, {rows}, {width}]")
    return embeds.reshape(1, rows, width)[:, :kept]


def _embeddings(name: str, asked: pb.Request, capabilities: pb.Capabilities, longest: int) -> np.ndarray:
    """[1, L, D], without the rows that are masked."""
    width = capabilities.embedding_width
    embeds = finite_floats(name, getattr(asked, name))
    if embeds.ndim < 2 or embeds.shape[:-2] not in ((), (1,)) or embeds.shape[-1] != width or not embeds.size:
        raise invalid(name, f"has shape {list(embeds.shape)}; give one prompt, as [L, {width}] or [1, L, {width}]")
    embeds = embeds.reshape(1, -1, width)
    if (mask_name := f"{name}_mask") in given(asked):
        mask = tensors.decode(getattr(asked, mask_name), mask_name)
        rows = embeds.shape[1]
        if mask.shape not in ((rows,), (1, rows)):
            raise invalid(mask_name, f"has shape {list(mask.shape)}; give [{rows}] or [1, {rows}]")
        kept = np.count_nonzero(mask)
        if not kept or not np.array_equal(mask.reshape(-1), np.arange(rows) < kept):
            raise invalid(mask_name, "must be one or more ones, then zeros; pad embeddings on the right")
        embeds = embeds[:, :kept]
    if longest and embeds.shape[1] > longest + capabilities.uncounted_rows:
        remedy = "embeddings are never cut: shorten them, or raise max_sequence_length"
        raise invalid(name, f"has {embeds.shape[1]} rows, over max_sequence_length={longest}; {remedy}")
    return embeds
