"""The size at which a model reads an input image. Each family's authors compute it in a way of their own."""

import itertools
import math
from collections.abc import Callable

from PIL import Image

from flowtick import v1 as pb

# A width and a height.
Size = tuple[int, int]

# The sizes that FLUX.1 Kontext was trained at, each about 1024² pixels.
_KONTEXT_SIDE = 1024
_KONTEXT_UPRIGHT = [
    *((672, 1568), (688, 1504), (720, 1456), (752, 1392), (800, 1328)),
    *((832, 1248), (880, 1184), (944, 1104), (1024, 1024)),
]
_KONTEXT_SIZES = sorted({*_KONTEXT_UPRIGHT, *((height, width) for width, height in _KONTEXT_UPRIGHT)})


def nearest(size: Size, pixels: int, multiple: int) -> Size:
    """Scale to the area, and round each side to the nearest multiple."""
    ratio = size[0] / size[1]
    width = math.sqrt(pixels * ratio)
    return to_multiple(width, multiple), to_multiple(width / ratio, multiple)


def truest(size: Size, pixels: int, multiple: int) -> Size:
    """Scale to the area, and round each side up or down, whichever keeps the proportions best."""
    ratio = size[0] / size[1]
    width = math.sqrt(pixels * ratio)
    candidates = [nearest(size, pixels, multiple)]  # first, so that it wins a tie
    for across, along in itertools.product((math.floor, math.ceil), repeat=2):
        candidates.append((to_multiple(width, multiple, across), to_multiple(width / ratio, multiple, along)))
    return min(candidates, key=lambda candidate: stretch(size, candidate))


def bounded(size: Size, least_pixels: int, most_pixels: int, multiple: int) -> Size:
    """Round each side to the nearest multiple. Scale first if the area would then be out of bounds."""
    width, height = size
    rounded = to_multiple(width, multiple), to_multiple(height, multiple)
    if math.prod(rounded) > most_pixels:
        shrink = math.sqrt(width * height / most_pixels)
        return to_multiple(width / shrink, multiple, math.floor), to_multiple(height / shrink, multiple, math.floor)
    if math.prod(rounded) < least_pixels:
        grow = math.sqrt(least_pixels / (width * height))
        return to_multiple(width * grow, multiple, math.ceil), to_multiple(height * grow, multiple, math.ceil)
    return rounded


def past(size: Size, pixels: int, multiple: int) -> Size:
    """Scale to the area. The sides of an image that shrinks are rounded down, and those of one that grows, up."""
    return bounded(size, pixels, pixels, multiple)


def down(size: Size, pixels: int, multiple: int) -> Size:
    """Scale to the area, and round each side down."""
    width, height = size
    scaled = math.isqrt(pixels * width // height), math.isqrt(pixels * height // width)
    return to_multiple(scaled[0], multiple, math.floor), to_multiple(scaled[1], multiple, math.floor)


def filling(size: Size, pixels: int, multiple: int) -> Size:
    """Round one side down, and let the other fill the area. The side is chosen for the closer proportions."""
    width, height = down(size, pixels, multiple)
    by_height = to_multiple(pixels / height, multiple, math.floor), height
    by_width = width, to_multiple(pixels / width, multiple, math.floor)
    return min(by_height, by_width, key=lambda candidate: stretch(size, candidate))


def kontext(size: Size, pixels: int, multiple: int) -> Size:
    """The nearest size that FLUX.1 Kontext was trained at, scaled to the area."""
    width, height = nearest_kontext_size(size)
    factor = math.sqrt(pixels) / _KONTEXT_SIDE
    return to_multiple(width * factor, multiple), to_multiple(height * factor, multiple)


def nearest_kontext_size(size: Size) -> Size:
    return min(_KONTEXT_SIZES, key=lambda trained: abs(trained[0] / trained[1] - size[0] / size[1]))


def stretch(size: Size, other: Size) -> float:
    """How many times wider or narrower the one is than the other, at the same height."""
    products = size[0] * other[1], size[1] * other[0]
    return max(products) / min(products)


def to_multiple(side: float, multiple: int, rounding: Callable[[float], int] = round) -> int:
    return max(rounding(side / multiple), 1) * multiple


# By the name in `InputImages.sizing`.
_RULES = {"": nearest, "past": past, "down": down, "filling": filling, "kontext": kontext}


def read_size(size: Size, rule: pb.InputImages, pixels: int) -> Size:
    """The size at which the model reads an image of `size`, given the area to aim for."""
    return _RULES[rule.sizing](size, pixels, rule.size_multiple)


def area(rule: pb.InputImages, request: pb.Request) -> int:
    """The area at which the model reads a request's images."""
    return request.resolution**2 or rule.pixels


def scale(image: Image.Image, rule: pb.InputImages, pixels: int) -> Image.Image:
    return image.resize(read_size(image.size, rule, pixels), Image.Resampling.LANCZOS)


def crop_centre(image: Image.Image, size: Size) -> Image.Image:
    left = (image.width - size[0]) // 2
    top = (image.height - size[1]) // 2
    return image.crop((left, top, left + size[0], top + size[1]))


def warn_of_other_proportions(change: str, size: Size, output: Size, multiple: int, warnings: list[str]) -> None:
    """Warn if the output's proportions are further from an image's than the rounding of its sides explains."""
    ratio = size[0] / size[1]
    width, height = output
    if (width - multiple) / (height + multiple) <= ratio and ratio * (height - multiple) <= width + multiple:
        return
    sizes = f"from {size[0]}×{size[1]} to {width}×{height}"
    warnings.append(f"{change} {sizes}; leave out height or width to keep its proportions")
