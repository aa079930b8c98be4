"""The fields of OpenAI's image routes, as flowtick's parameters. Most of flowtick's own may stand beside them."""

import re
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from flowtick import v1 as pb
from flowtick.errors import did_you_mean, invalid, quote
from flowtick.http import uploads
from flowtick.protocol.parameters import BULKY, FIELDS, ROLLOUT_ONLY, TABLE, Role, keywords, with_role

_MAX_PARTIAL_IMAGES = 3
# Tensors, and parameters that ask for something other than images and clips.
_UNSERVED = {*BULKY, *with_role(Role.HAND_OFF), "output_type", "outputs", "modalities", "text_logprobs"}
# flowtick's parameters that mean the same here.
OWN = tuple(name for name in FIELDS if name not in _UNSERVED)
# OpenAI's settings that no model here has: the values that ask for nothing, and what to do in place of the others.
_NO_EFFECT = {
    "quality": (("auto", "standard"), "set num_inference_steps"),
    "complexity": ((), "set num_inference_steps"),
    "style": ((), "describe it in the prompt"),
    "input_fidelity": ((), "set strength, where the model has it"),
    "background": (("auto", "opaque"), "the model decides whether an image has transparency"),
    "moderation": ((), "nothing is filtered"),
    "store": ((False,), "the server keeps no images"),
}
# Who the caller's own user is. It is not kept.
_IDENTITY = ("user", "safety_identifier")
_NOT_TEXT = ("n", "stream", "partial_images", "output_compression", "store", "alpha_mask", "extra_body")
_HTTP_ONLY = ("model", "size", "output_format", "response_format", *_NOT_TEXT, *_NO_EFFECT, *_IDENTITY)
_FILES = ("image", "images", "mask", "mask_image")


@dataclass
class Order:
    """What a caller asks for."""

    parameters: dict[str, Any] = field(default_factory=dict)
    # For a parameter that one of OpenAI's fields has set, that field.
    names: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # As the caller named it: the model, an adapter, or one of OpenAI's models.
    model: str = ""
    # OpenAI's kind of mask, which is transparent where the image is to change.
    mask: bytes | None = None
    # Whether the transparent part of a lone image is its mask, as it is for OpenAI.
    alpha_mask: bool = True
    output_format: str = "png"
    # A JPEG's or a WebP's quality, where that is not the denoiser's own.
    quality: int | None = None
    # The fields that carry each file: "b64_json", "url", or both.
    carriers: tuple[str, ...] = ("b64_json",)
    stream: bool = False
    # The most previews to send of each output; None sends all.
    partial_images: int | None = None
    progress: bool = False

    @property
    def converts(self) -> bool:
        """Whether the HTTP server makes the files from the denoiser's PNGs."""
        return self.output_format in ("jpeg", "webp") and self.quality is not None

    def set(self, name: str, value: Any, source: str) -> None:
        if name in self.parameters:
            raise invalid(source, f"was given with {self.names.get(name, name)}; give one of them")
        self.parameters[name] = value
        self.names[name] = source


def read(given: dict[str, Any], served: pb.Capabilities, edit: bool) -> Order:
    given = _with_extra_body(given)
    _check_names(given, edit)
    order = Order({name: value for name, value in given.items() if name in OWN})
    order.model = _text("model", given.get("model", ""))
    if "n" in given:
        order.set("num_outputs_per_prompt", given["n"], "n")
    _read_size(order, _text("size", given.get("size", "auto")))
    _read_format(order, given, served)
    _read_delivery(order, given, served, edit)
    _read_carriers(order, given)
    for name, (neutral, remedy) in _NO_EFFECT.items():
        if name in given and given[name] not in neutral:
            order.warnings.append(f"{name} has no effect here; {remedy}")
    if any(given.get(name, []) != [] for name in ROLLOUT_ONLY):
        order.parameters["outputs"] = ["pixels"] if given.get("logprobs") is False else ["pixels", "all_log_probs"]
    if edit:
        _read_files(order, given)
    return order


def is_json_in_a_form(name: str) -> bool:
    return name in _NOT_TEXT or (name in OWN and FIELDS[name].type != FieldDescriptor.TYPE_STRING)


def output_formats(served: pb.Capabilities) -> tuple[str, ...]:
    if "fps" in served.parameters:
        return "png", "jpeg", "webp", "mp4"
    return "png", "jpeg", "webp"


def defaults(served: pb.Capabilities, edit: bool) -> dict[str, Any]:
    values = keywords(served.defaults)
    if edit:
        values |= keywords(served.input_images.defaults)
    return values


def _with_extra_body(given: dict[str, Any]) -> dict[str, Any]:
    """The fields that are not null. OpenAI's SDK merges `extra_body` into them; some clients send it as a field."""
    merged = {name: value for name, value in given.items() if value is not None}
    extra = merged.pop("extra_body", {})
    if not isinstance(extra, dict) or "extra_body" in extra:
        raise invalid("extra_body", 'must be an object of parameters, such as {"seed": 0}')
    for name, value in extra.items():
        if value is None:
            continue
        if name in merged and merged[name] != value:
            raise invalid(name[:100], "has another value in extra_body; give it once")
        merged[name] = value
    return merged


def _check_names(given: dict[str, Any], edit: bool) -> None:
    known = (*OWN, *_HTTP_ONLY, *(_FILES if edit else ()))
    for name in given:
        if name in known:
            continue
        if name in _FILES:
            raise invalid(name, "belongs to an edit; send this to /v1/images/edits")
        if name == "output_type":
            raise invalid(name, "is not served over HTTP; give output_format")
        if name in TABLE:
            raise invalid(name, "is not served over HTTP; use gRPC")
        if not name:
            raise invalid("body", "has a field with no name; leave it out")
        name = name[:100]
        raise invalid(name, "is not a parameter; " + did_you_mean(name, known, "leave it out"))


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise invalid(name, f"must be a string, not {quote(value)}")
    return value


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise invalid(name, f"must be true or false, not {quote(value)}")
    return value


def _whole(name: str, value: Any, most: int) -> int:
    if type(value) is not int or not 0 <= value <= most:
        raise invalid(name, f"must be a whole number from 0 to {most}, not {quote(value)}")
    return value


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise invalid(name, f"must be one of {', '.join(choices)}, not {quote(value)}")
    return value


def _read_size(order: Order, size: str) -> None:
    if size == "auto":
        return
    sides = re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", size)
    if not sides:
        raise invalid("size", f'must be "auto" or WIDTHxHEIGHT, such as "1024x768", not {quote(size)}')
    order.set("width", int(sides[1]), "size")
    order.set("height", int(sides[2]), "size")


def _read_format(order: Order, given: dict[str, Any], served: pb.Capabilities) -> None:
    order.output_format = _choice("output_format", given.get("output_format", "png"), output_formats(served))
    _switch("metadata", given.get("metadata", False))
    if "output_compression" in given:
        quality = _whole("output_compression", given["output_compression"], 100)
        if order.output_format in ("jpeg", "webp"):
            order.quality = quality
        elif quality != 100:
            order.warnings.append("output_compression has no effect unless output_format is jpeg or webp")
    order.set("output_type", "png" if order.converts else order.output_format, "output_format")


def _read_carriers(order: Order, given: dict[str, Any]) -> None:
    if "response_format" in given:
        chosen = _choice("response_format", given["response_format"], ("b64_json", "url"))
        order.carriers = (chosen,)
        if chosen == "url" and order.stream:  # OpenAI's events always have b64_json
            order.carriers = ("b64_json", "url")
    elif order.model.startswith("dall-e-") and not order.stream:
        # OpenAI's default for these models is a URL, so some of their clients read nothing else.
        order.carriers = ("b64_json", "url")


def _read_delivery(order: Order, given: dict[str, Any], served: pb.Capabilities, edit: bool) -> None:
    order.stream = _switch("stream", given.get("stream", False))
    order.progress = _switch("progress", given.get("progress", False))
    # A stream begins with its first event, so it needs them whether or not its reader does.
    order.parameters["progress"] = order.stream
    count = _whole("partial_images", given.get("partial_images", 0), _MAX_PARTIAL_IMAGES)
    for name in ("partial_images", "preview_every", "progress"):
        if given.get(name) and not order.stream:
            raise invalid(name, "needs a stream; set stream to true")
    if not count:
        return
    if "preview_every" not in served.parameters:
        order.warnings.append("partial_images has no effect here; this model makes no previews")
        return
    order.partial_images = count
    steps = _steps(given, defaults(served, edit))
    order.set("preview_every", max(steps // (count + 1), 1), "partial_images")


def _steps(given: dict[str, Any], unset: dict[str, Any]) -> int:
    """About how many will run. A bad value is the gateway's to refuse."""
    steps = given.get("num_inference_steps")
    sigmas = given.get("sigmas")
    if type(steps) is not int or not 0 < steps < 2**31:
        steps = len(sigmas) if isinstance(sigmas, list) and sigmas else unset.get("num_inference_steps", 1)
    strength = (unset | given).get("strength")
    return int(steps * strength) if isinstance(strength, float) and 0 < strength < 1 else steps


def _read_files(order: Order, given: dict[str, Any]) -> None:
    for name in ("image", "images"):
        if name in given:
            files = given[name] if isinstance(given[name], list) else [given[name]]
            order.set("image", [uploads.file(name, file) for file in files], name)
    if not order.parameters.get("image"):
        raise invalid("image", "is missing; upload the image to edit, or call /v1/images/generations")
    order.alpha_mask = _switch("alpha_mask", given.get("alpha_mask", True))
    if "mask_image" in given:
        order.set("mask_image", uploads.file("mask_image", given["mask_image"]), "mask_image")
    if "mask" in given:
        if "mask_image" in given:
            raise invalid("mask", "was given with mask_image; give one of them")
        order.mask = uploads.file("mask", given["mask"])
