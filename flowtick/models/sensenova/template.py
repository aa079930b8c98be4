"""The conversations that the model was trained on, one for each guidance branch."""

from pathlib import Path

from flowtick import v1 as pb
from flowtick.errors import invalid
from flowtick.models.sensenova.source import (
    EMPTY,
    FULL,
    IMAGE_START,
    IMAGE_TOKEN,
    IMAGES_ONLY,
    PLACEHOLDER,
    THINK_END,
    TURN_END,
    branches,
)

# The SenseNova authors' text, as vllm-omni (Apache-2.0) carries it. The model expects it word for word.
_SYSTEM = Path(__file__).with_name("system_prompt.txt").read_text(encoding="utf-8").removesuffix("\n")
_THINK = "<think>\n"
_WITHOUT_THINKING = f"{_THINK}\n{THINK_END}\n\n{IMAGE_START}"


def conversations(request: pb.Request) -> dict[str, str]:
    """The text of each branch that the request needs, with a placeholder for each image."""
    if not request.HasField("prompt"):
        raise invalid("prompt", "SenseNova builds its guidance branches from text; give prompt")
    images = len(request.image)
    makes_image = "text" not in request.modalities
    prompt = _place_images(request.prompt, images, makes_image) if images else request.prompt
    if not makes_image:
        return {FULL: _chat(prompt, "")}
    texts = {
        FULL: _turn("system", _SYSTEM) + _chat(prompt, _THINK if request.think else _WITHOUT_THINKING),
        IMAGES_ONLY: _chat(PLACEHOLDER * images, IMAGE_START),
        EMPTY: _chat("", IMAGE_START),
    }
    return {branch: texts[branch] for branch in branches(request.true_cfg_scale, request.img_cfg_scale, images)}


def _place_images(prompt: str, images: int, makes_image: bool) -> str:
    for marker in (IMAGE_START, IMAGE_TOKEN):
        if marker in prompt:
            raise invalid("prompt", f"{marker} is the model's own marker; write {PLACEHOLDER} where an image belongs")
    placed = prompt.count(PLACEHOLDER)
    if placed > images:
        raise invalid("prompt", f"has {placed} {PLACEHOLDER} markers for {images} images; give an image for each")
    if makes_image and images > 1 and not placed:
        return "".join(f"Image-{number + 1}:{PLACEHOLDER}\n" for number in range(images)) + prompt
    return f"{PLACEHOLDER}\n" * (images - placed) + prompt


def _turn(role: str, text: str) -> str:
    return f"<|im_start|>{role}\n{text}{TURN_END}\n"


def _chat(prompt: str, reply: str) -> str:
    return f"{_turn('user', prompt)}<|im_start|>assistant\n{reply}"
