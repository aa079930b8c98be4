"""Edits through OpenAI's SDK: image to image, and inpainting with its kind of mask."""

import base64

import numpy as np
import openai
import pytest

from tests.support.web import data, opened, png

PROMPT = "a blue square on the left"
OWN = {"seed": 1, "num_inference_steps": 8, "strength": 1.0}
LEFT = np.broadcast_to(np.arange(64) < 32, (64, 64))


@pytest.fixture(scope="module")
def source(grpc_client):
    return grpc_client.generate("a red circle on the left", seed=0, num_inference_steps=8, output_type="png").png[0]


def erased(where):
    """As an editor saves it: white, but transparent where the picture is to change."""
    return png(np.dstack([np.full((64, 64, 3), 255), 255 * ~where]))


def test_a_form_keeps_its_types_and_gives_the_files_over_grpc(sdk, grpc_client, source):
    own = {"seeds": [2**63 - 1, 0], "strength": 0.5, "sigmas": [1, 0.7, 0.4, 0.1], "cfg_normalize": False}
    own |= {"negative_prompt": "", "true_cfg_scale": 2, "adapter": ["style"], "lora_scale": [0.5]}
    reply = sdk.images.edit(image=[source], prompt="7", n=2, size="48x48", output_format="jpeg", extra_body=own)
    expected = grpc_client.generate("7", image=source, width=48, height=48, output_type="jpeg", **own)
    assert [data(picture) for picture in reply.data] == expected.jpeg


def test_the_picture_changes_where_the_mask_is_transparent(sdk, grpc_client, source):
    reply = sdk.images.edit(image=source, mask=erased(LEFT), prompt=PROMPT, extra_body=OWN)
    expected = grpc_client.generate(PROMPT, image=source, mask_image=png(255 * LEFT), **OWN)
    np.testing.assert_array_equal(edited := np.asarray(opened(reply.data[0])), expected.pixels[0])
    kept = np.asarray(opened(sdk.images.edit(image=source, mask=erased(~LEFT), prompt=PROMPT, extra_body=OWN).data[0]))
    blue, red = ((pixels[LEFT] @ [-1, 0, 1]).mean() for pixels in (edited, kept))
    assert blue > 20 and red < -20


def test_json_with_data_urls_streams_the_same_edit(sdk, source):
    def url(file):
        return {"image_url": f"data:image/png;base64,{base64.b64encode(file).decode()}"}

    own = {"seed": 1, "num_inference_steps": 20}  # at the default strength, which runs only some of them
    whole = sdk.images.edit(image=source, mask=erased(LEFT), prompt=PROMPT, extra_body=own)
    in_form = sdk.images.edit(
        image=source, mask=erased(LEFT), prompt=PROMPT, stream=True, partial_images=3, extra_body=own
    )
    own["mask"] = url(erased(LEFT))
    in_json = sdk.images.edit(images=[url(source)], prompt=PROMPT, stream=True, partial_images=3, extra_body=own)
    for events in (list(in_form), list(in_json)):
        assert [event.type for event in events] == [*["image_edit.partial_image"] * 3, "image_edit.completed"]
        assert data(events[-1]) == data(whole.data[0])


def test_a_bad_picture_or_mask_is_refused_by_name(sdk, source):
    for files, param, words in [
        ({"image": b"text"}, "image", "PNG, JPEG or WebP"),
        ({"image": source[:-200]}, "image", "cannot be decoded"),
        ({"image": [source, source]}, "image", "at most 1"),
        ({"image": source, "mask": erased(LEFT)[:90]}, "mask", "whole PNG"),
        ({"image": source, "mask": png(255 * LEFT)}, "mask", "no fully transparent pixel.*mask_image"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words) as caught:
            sdk.images.edit(prompt=PROMPT, **files)
        assert caught.value.param == param
