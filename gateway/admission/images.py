"""Input images: how many, how large, and the size that they give to the output. Only their headers are read here."""

from flowtick import v1 as pb
from flowtick.errors import invalid
from flowtick.media import images, sizing
from flowtick.media.sizing import Size
from flowtick.options import Limits
from flowtick.protocol.parameters import EMBEDDINGS, given

# At a small size, rounding each side by itself can stretch an image by more than this.
_MOST_STRETCH = 1.05


def measure(asked: pb.Request, capabilities: pb.Capabilities, limits: Limits) -> list[Size]:
    """The size of each input image, upright. Images and a mask that are past a limit are refused."""
    rule = capabilities.input_images
    if rule.most and len(asked.image) > rule.most:
        raise invalid("image", f"{len(asked.image)} images are too many for this model; give at most {rule.most}")
    files = [("image", f"number {index}", file) for index, file in enumerate(asked.image)]
    if asked.HasField("mask_image"):
        files.append(("mask_image", "the file", asked.mask_image))
    max_aspect = rule.max_aspect or images.MAX_ASPECT
    sizes = []
    pixels = 0
    for field, name, file in files:
        width, height = images.size_of(file, name, field)
        if field == "mask_image":  # which may be as large as its image
            pixels = 0
        pixels += width * height
        if pixels > limits.max_image_pixels:
            problem = f"the input images hold over {limits.max_image_pixels} pixels"
            raise invalid(field, f"{problem}; scale them down, or raise --max-image-pixels")
        if max(width, height) > max_aspect * min(width, height):
            raise invalid(field, f"{name} is {width}×{height}; crop it to an aspect ratio of at most {max_aspect}")
        if min(width, height) < rule.min_side:
            raise invalid(field, f"{name} is {width}×{height}; scale it up until each side is at least {rule.min_side}")
        sizes.append((width, height))
    return sizes[: len(asked.image)]


def profile_warnings(asked: pb.Request) -> list[str]:
    damaged = [index for index, file in enumerate(asked.image) if images.has_damaged_profile(file)]
    return [f"image {index} has a damaged colour profile, and was read as sRGB" for index in damaged]


def check(method: str, asked: pb.Request, capabilities: pb.Capabilities) -> None:
    """Whether the images suit the method and the other fields."""
    rule = capabilities.input_images
    only_prompt = method == "encode" and (rule.redraws or rule.animates)
    if len(asked.image) < rule.fewest and not only_prompt:
        raise invalid("image", f"is missing; this model starts from an image, so give it at least {rule.fewest}")
    embedded = [name for name in given(asked) if name in EMBEDDINGS]
    if asked.image and embedded and rule.needs_tokens:
        raise invalid(embedded[0], "does not say where the input images stand in the prompt; give text or token IDs")
    if asked.image and only_prompt:
        raise invalid("image", "is no part of this model's prompt; give it to generate or rollout")
    for name in ("strength", "mask_image", "resolution"):
        if name in given(asked) and not asked.image:
            raise invalid(name, "applies to an input image; give that as `image`")


def check_filled(request: pb.Request, sizes: list[Size], capabilities: pb.Capabilities, limits: Limits) -> None:
    """Whether the images suit the request once it has its defaults."""
    rule = capabilities.input_images
    if sizes and rule.animates and request.num_frames == 1:
        raise invalid("num_frames", f"1 would be the image alone; give at least {capabilities.frames.stride + 1}")
    if not (request.resolution and capabilities.HasField("input_images")):
        return
    if len(sizes) * request.resolution**2 > limits.max_image_pixels:
        problem = f"the images would be read at over {limits.max_image_pixels} pixels in all"
        raise invalid("resolution", f"{problem}; give a lower one, or raise --max-image-pixels")
    for size in sizes:
        longest = max(_scaled(size, request.resolution**2, capabilities))
        if capabilities.max_side and longest > capabilities.max_side:
            problem = f"would give an image a side of {longest}, beyond this model's {capabilities.max_side}"
            raise invalid("resolution", f"{problem}; give a lower one")


def fill_size(request: pb.Request, sizes: list[Size], capabilities: pb.Capabilities) -> None:
    """Give the output the proportions of an input image, where the request leaves a side unset."""
    rule = capabilities.input_images
    if not (sizes and capabilities.HasField("input_images")):
        return
    size = sizes[0] if rule.first_sets_size else sizes[-1]
    sides: dict[str, int] = {name: getattr(request, name) for name in ("width", "height") if name in given(request)}
    if rule.sets_size:
        _fix_size(request, sides, sizing.read_size(size, rule, _read_area(request, capabilities)))
    elif not sides:
        request.width, request.height = _default_size(request, size, capabilities)
    elif "height" not in sides:
        request.height = sizing.to_multiple(request.width * size[1] / size[0], capabilities.size_multiple or 1)
    elif "width" not in sides:
        request.width = sizing.to_multiple(request.height * size[0] / size[1], capabilities.size_multiple or 1)


def _fix_size(request: pb.Request, sides: dict[str, int], size: Size) -> None:
    request.width, request.height = size
    for name, asked in sides.items():
        side = getattr(request, name)
        if side != asked:
            raise invalid(name, f"is {side} for this image at this resolution; leave it out, and give `resolution`")


def _read_area(request: pb.Request, capabilities: pb.Capabilities) -> int:
    side = request.resolution or capabilities.defaults.resolution
    return side**2 or capabilities.input_images.pixels


def _default_size(request: pb.Request, size: Size, capabilities: pb.Capabilities) -> Size:
    rule = capabilities.input_images
    defaults = capabilities.defaults
    chosen = capabilities.server_defaults
    pixels = _read_area(request, capabilities)
    if rule.keeps_small and not (request.resolution or defaults.resolution):
        pixels = min(pixels, size[0] * size[1])
    if not pixels or ((chosen.height or chosen.width) and not request.resolution):
        pixels = defaults.height * defaults.width or pixels
    width, height = _scaled(size, pixels, capabilities)
    if rule.redraws and sizing.stretch(size, (width, height)) > _MOST_STRETCH:
        width, height = sizing.truest(size, pixels, _multiple(capabilities))
    longest = capabilities.max_side
    if longest and max(width, height) > longest:  # a panorama, which must still fit the model's positions
        shrink = longest / max(width, height)
        width = sizing.to_multiple(width * shrink, _multiple(capabilities))
        height = sizing.to_multiple(height * shrink, _multiple(capabilities))
    return width, height


def _scaled(size: Size, pixels: int, capabilities: pb.Capabilities) -> Size:
    rule = pb.InputImages(sizing=capabilities.input_images.sizing, size_multiple=_multiple(capabilities))
    return sizing.read_size(size, rule, pixels)


def _multiple(capabilities: pb.Capabilities) -> int:
    return capabilities.input_images.size_multiple or capabilities.size_multiple or 1
