"""OpenAI's own SDK, which validates every reply strictly, against the HTTP server. Its images are those over gRPC."""

import io
import json
import typing
import urllib.request

import numpy as np
import openai
import pytest
from PIL import ExifTags, Image

from tests.support.checks import LORA, counter, eventually, wait_until_idle
from tests.support.web import data, opened

PROMPT = "a red circle"
QUICK = {"seed": 2**63 - 1, "num_inference_steps": 4}
SLOW = {"num_inference_steps": 2000, "extra_args": {"fault": "slow"}}


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
def test_the_files_are_those_over_grpc(sdk, grpc_client, kind):
    own = QUICK | {"negative_prompt": "", "true_cfg_scale": 2.5, "flow_shift": 2}
    sent = own | {"metadata": True}
    reply = sdk.images.generate(model="demo", prompt=PROMPT, n=2, size="64x48", output_format=kind, extra_body=sent)
    expected = grpc_client.generate(PROMPT, num_outputs_per_prompt=2, width=64, height=48, output_type=kind, **sent)
    assert [data(image) for image in reply.data] == expected.files
    assert [image.seed for image in reply.data] == expected.seeds
    assert (reply.size, reply.output_format, reply.warnings) == ("64x48", kind, [])
    assert reply._request_id == reply.request_id


def test_a_reply_says_what_ran_and_its_parameters_make_the_same_images(sdk):
    own = {"num_inference_steps": 3, "lora_scale": 0, "priority": 2}
    reply = sdk.images.generate(model="style", prompt=PROMPT, n=2, extra_body=own)
    assert (reply.model, reply.base_model) == ("style", "demo")
    assert reply.parameters.items() >= {"adapter": "style", "lora_scale": 0, "width": 64}.items()
    assert reply.parameters.keys().isdisjoint({"prompt", "priority", "output_type"})
    again = sdk.images.generate(prompt=PROMPT, extra_body=reply.parameters)
    assert [data(image) for image in again.data] == [data(image) for image in reply.data]


@pytest.mark.parametrize("fields", [{}, {"output_compression": 100}], ids=["default quality", "chosen quality"])
@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
def test_a_file_holds_the_prompt_and_settings_only_with_metadata(sdk, kind, fields):
    prompt = "a secret circle, ü"
    asked = {"prompt": prompt, "output_format": kind, **fields}
    plain = sdk.images.generate(**asked, extra_body=QUICK).data[0]
    streamed = list(sdk.images.generate(**asked, stream=True, partial_images=1, extra_body=QUICK))
    assert len(streamed) == 2
    for file in map(data, [plain, *streamed]):
        assert b"secret" not in file and b"seed" not in file and b"flowtick" not in file
    tagged = opened(sdk.images.generate(**asked, extra_body=QUICK | {"metadata": True}).data[0])
    text = tagged.info["flowtick"] if kind == "png" else tagged.getexif()[ExifTags.Base.ImageDescription]
    assert json.loads(text)["parameters"].items() >= {"prompt": prompt, "seeds": [QUICK["seed"]]}.items()
    np.testing.assert_array_equal(tagged, opened(plain))


def test_settings_that_a_jpeg_cannot_hold_cost_a_warning_and_not_the_image(sdk):
    reply = sdk.images.generate(prompt="red " * 17000, output_format="jpeg", extra_body=QUICK | {"metadata": True})
    assert opened(reply.data[0]).size == (64, 64)
    assert any(warning.startswith("metadata is left out") for warning in reply.warnings)


@pytest.mark.parametrize("kind", ["png", "webp"])
def test_a_url_is_a_data_url_of_the_same_file(sdk, kind):
    asked = {"prompt": PROMPT, "output_format": kind, "extra_body": QUICK}
    (image,) = sdk.images.generate(**asked, response_format="url").data
    (event,) = sdk.images.generate(**asked, response_format="url", stream=True)
    assert image.b64_json is None and image.url.startswith("data:") and event.url == image.url
    with urllib.request.urlopen(image.url) as file:
        assert file.headers.get_content_type() == f"image/{kind}"
        assert file.read() == data(event) == data(sdk.images.generate(**asked).data[0])


@pytest.mark.parametrize("name", ["", *typing.get_args(openai.types.ImageModel)])
def test_each_of_openais_models_means_the_served_one(sdk, name):
    assert sdk.images.generate(model=name, prompt=PROMPT, extra_body={"num_inference_steps": 1}).model == "demo"
    assert not name or sdk.models.retrieve(name).id == "demo"


def test_an_adapter_named_like_one_of_openais_models_is_still_chosen(sdk, grpc_client):
    version = grpc_client.load_adapter("dall-e-2", LORA)
    try:
        assert sdk.images.generate(model="dall-e-2", prompt=PROMPT, extra_body=QUICK).adapter_version == version
    finally:
        grpc_client.unload_adapter("dall-e-2")


def test_output_compression_is_the_files_quality(sdk, grpc_client):
    reply = sdk.images.generate(prompt=PROMPT, output_format="webp", output_compression=20, extra_body=QUICK)
    grpc_client.generate(PROMPT, **QUICK).images[0].save(expected := io.BytesIO(), "WEBP", quality=20)
    assert data(reply.data[0]) == expected.getvalue()


def test_adapters_are_listed_and_chosen_as_models(sdk, grpc_client):
    version = grpc_client.load_adapter("team/ü 1", {name: -value for name, value in LORA.items()})
    assert [model.id for model in sdk.models.list()] == ["demo", "style", "team/ü 1"]
    assert sdk.models.retrieve("team/ü 1").version == version
    images = set()
    for model, adapter in {"demo": None, "style": "style", "team/ü 1": "team/ü 1"}.items():
        image = data(sdk.images.generate(model=model, prompt=PROMPT, extra_body=QUICK | {"metadata": True}).data[0])
        assert [image] == grpc_client.generate(PROMPT, adapter=adapter, output_type="png", metadata=True, **QUICK).png
        images.add(image)
    assert len(images) == 3
    grpc_client.unload_adapter("team/ü 1")
    with pytest.raises(openai.NotFoundError, match="team/ü 1") as caught:
        sdk.models.retrieve("team/ü 1")
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize(("count", "steps"), [(0, []), (1, [4]), (3, [2, 4, 6])])
def test_a_stream_has_the_partial_images_that_were_asked_for_and_then_the_images(sdk, grpc_client, count, steps):
    own = {"seed": 0, "num_inference_steps": 8}
    events = list(sdk.images.generate(prompt=PROMPT, n=2, stream=True, partial_images=count, extra_body=own))
    *previews, expected = grpc_client.stream(PROMPT, num_outputs_per_prompt=2, preview_every=2, **own)
    previews = {(event.step, event.output): event.image for event in previews if event.image}
    partials = [(event.partial_image_index, event.step, event.index) for event in events[:-2]]
    assert partials == [(index, step, output) for index, step in enumerate(steps) for output in range(2)]
    for event in events[:-2]:
        assert isinstance(event, openai.types.ImageGenPartialImageEvent)
        np.testing.assert_array_equal(opened(event), previews[event.step, event.index])
    assert {type(event) for event in events[-2:]} == {openai.types.ImageGenCompletedEvent}
    np.testing.assert_array_equal([opened(event) for event in events[-2:]], expected.result.pixels)


def test_a_rollouts_parameters_make_a_rollout(sdk, grpc_client):
    own = QUICK | {"sde_steps": [1, 2], "sde_branches": [1, 2]}
    reply = sdk.images.generate(prompt=PROMPT, n=2, extra_body=own)
    expected = grpc_client.rollout(PROMPT, num_outputs_per_prompt=2, **own)
    np.testing.assert_array_equal([opened(image) for image in reply.data], expected.pixels)
    assert [image.log_probs for image in reply.data] == expected.all_log_probs.tolist()
    assert [image.nodes for image in reply.data] == [[0, 0], [0, 1]]
    assert reply.sde_steps == [1, 2]


def test_what_has_no_effect_earns_a_warning(sdk):
    own = QUICK | {"guidance_scale": 1.0}
    reply = sdk.images.generate(prompt=PROMPT, quality="high", background="auto", user="u", extra_body=own)
    assert [warning.split()[0] for warning in reply.warnings] == ["quality", "guidance_scale"]
    assert Image.open(io.BytesIO(data(reply.data[0]))).size == (64, 64)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "kind", "param", "words"),
    [
        ({"size": "65x64"}, openai.BadRequestError, "size", "size: width .*multiple"),
        ({"size": "large"}, openai.BadRequestError, "size", "WIDTHxHEIGHT"),
        ({"size": "64x64", "width": 64}, openai.BadRequestError, "size", "given with width"),
        ({"n": 1000}, openai.BadRequestError, "n", "--max-outputs"),
        ({"n": "2"}, openai.BadRequestError, "n", "whole numbers"),
        ({"prompt": None}, openai.BadRequestError, "prompt", "prompt"),
        ({"prompt": ["a", "b"]}, openai.BadRequestError, "prompt", "one request for each"),
        ({"response_format": "file"}, openai.BadRequestError, "response_format", "b64_json, url"),
        ({"output_format": "gif"}, openai.BadRequestError, "output_format", "png, jpeg, webp"),
        ({"output_format": "mp4"}, openai.BadRequestError, "output_format", "png, jpeg, webp, not"),
        ({"size": "160000x160000"}, openai.BadRequestError, "size", "--max-pixels"),
        ({"metadata": "yes"}, openai.BadRequestError, "metadata", "true or false"),
        ({"seed": 1, "extra_body": {"seed": 2}}, openai.BadRequestError, "seed", "another value in extra_body"),
        ({"partial_images": 4}, openai.BadRequestError, "partial_images", "0 to 3"),
        ({"negative_promt": ""}, openai.BadRequestError, "negative_promt", "did you mean negative_prompt"),
        ({"latents": [[0.0]]}, openai.BadRequestError, "latents", "gRPC"),
        ({"model": "stlye"}, openai.NotFoundError, "model", "/v1/models"),
    ],
)
def test_a_refusal_is_a_typed_error_that_names_the_callers_field(sdk, fields, kind, param, words, stream):
    with pytest.raises(kind, match=words) as caught:
        sdk.images.generate(prompt=PROMPT, stream=stream, extra_body=fields)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


def test_a_failure_on_the_server_has_its_status_or_ends_the_stream(sdk, grpc_client):
    failing = QUICK | {"extra_args": {"fault": "raise"}}
    with pytest.raises(openai.InternalServerError) as caught:
        sdk.images.generate(prompt=PROMPT, extra_body=failing)
    assert (caught.value.status_code, caught.value.type) == (500, "server_error")
    with pytest.raises(openai.InternalServerError) as caught:
        sdk.images.generate(prompt=PROMPT, extra_body=SLOW | {"timeout": 0.2})
    assert (caught.value.status_code, caught.value.param) == (504, "timeout")
    stream = sdk.images.generate(prompt=PROMPT, stream=True, extra_body=SLOW | {"tag": "mine"})
    assert grpc_client.abort_all(tag="mine") == 1
    with pytest.raises(openai.APIError, match="abort_all"):
        list(stream)
    grpc_client.sleep()
    try:
        with pytest.raises(openai.InternalServerError, match=r"503.*asleep"):
            sdk.images.generate(prompt=PROMPT)
    finally:
        grpc_client.wake()


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_leaves_cancels_the_request(sdk, grpc_client, stream):
    """Left to run, it would take 100 s."""
    before = counter(grpc_client, "denoiser", "ticks_total")
    if stream:
        with sdk.images.generate(prompt=PROMPT, stream=True, extra_body=SLOW):
            eventually(lambda: counter(grpc_client, "denoiser", "ticks_total") > before)
    else:
        with pytest.raises(openai.APITimeoutError):
            sdk.images.generate(prompt=PROMPT, extra_body=SLOW, timeout=1.5)
    wait_until_idle(grpc_client)
    assert 0 < counter(grpc_client, "denoiser", "ticks_total") - before < 1000
