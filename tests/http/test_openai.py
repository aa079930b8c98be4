"""OpenAI's own SDK against the HTTP front. Its pictures are those over gRPC."""

import io

import numpy as np
import openai
import pytest
from PIL import Image

from tests.support.checks import LORA, counter, eventually, wait_until_idle
from tests.support.web import data, opened

PROMPT = "a red circle"
QUICK = {"seed": 2**63 - 1, "num_inference_steps": 4}
SLOW = {"num_inference_steps": 2000, "extra_args": {"fault": "slow"}}


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
def test_the_files_are_those_over_grpc(sdk, grpc_client, kind):
    own = QUICK | {"negative_prompt": "", "true_cfg_scale": 2.5, "flow_shift": 2}
    reply = sdk.images.generate(model="demo", prompt=PROMPT, n=2, size="64x48", output_format=kind, extra_body=own)
    expected = grpc_client.generate(PROMPT, num_outputs_per_prompt=2, width=64, height=48, output_type=kind, **own)
    assert [data(picture) for picture in reply.data] == expected.files
    assert [picture.seed for picture in reply.data] == expected.seeds
    assert (reply.size, reply.output_format, reply.warnings) == ("64x48", kind, [])
    assert reply._request_id == reply.request_id
    openai.types.ImagesResponse.model_validate(reply.to_dict())


def test_output_compression_is_the_files_quality(sdk, grpc_client):
    reply = sdk.images.generate(prompt=PROMPT, output_format="webp", output_compression=20, extra_body=QUICK)
    grpc_client.generate(PROMPT, **QUICK).images[0].save(expected := io.BytesIO(), "WEBP", quality=20)
    assert data(reply.data[0]) == expected.getvalue()


def test_adapters_are_listed_and_chosen_as_models(sdk, grpc_client):
    version = grpc_client.load_adapter("team/ü 1", {name: -value for name, value in LORA.items()})
    assert [model.id for model in sdk.models.list()] == ["demo", "style", "team/ü 1"]
    assert sdk.models.retrieve("team/ü 1").version == version
    pictures = set()
    for model, adapter in {"demo": None, "style": "style", "team/ü 1": "team/ü 1"}.items():
        picture = data(sdk.images.generate(model=model, prompt=PROMPT, extra_body=QUICK).data[0])
        assert [picture] == grpc_client.generate(PROMPT, adapter=adapter, output_type="png", **QUICK).png
        pictures.add(picture)
    assert len(pictures) == 3
    grpc_client.unload_adapter("team/ü 1")
    with pytest.raises(openai.NotFoundError, match="team/ü 1") as caught:
        sdk.models.retrieve("team/ü 1")
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize(("count", "steps"), [(0, []), (1, [4]), (3, [2, 4, 6])])
def test_a_stream_has_the_partial_images_that_were_asked_for_and_then_the_pictures(sdk, grpc_client, count, steps):
    own = {"seed": 0, "num_inference_steps": 8}
    events = list(sdk.images.generate(prompt=PROMPT, n=2, stream=True, partial_images=count, extra_body=own))
    *previews, expected = grpc_client.stream(PROMPT, num_outputs_per_prompt=2, preview_every=2, **own)
    previews = {(event.step, event.output): event.image for event in previews if event.image}
    partials = [(event.partial_image_index, event.step, event.index) for event in events[:-2]]
    assert partials == [(index, step, output) for index, step in enumerate(steps) for output in range(2)]
    for event in events[:-2]:
        openai.types.ImageGenPartialImageEvent.model_validate(event.to_dict())
        np.testing.assert_array_equal(opened(event), previews[event.step, event.index])
    assert {event.type for event in events[-2:]} == {"image_generation.completed"}
    np.testing.assert_array_equal([opened(event) for event in events[-2:]], expected.result.pixels)


def test_a_rollouts_parameters_make_a_rollout(sdk, grpc_client):
    own = QUICK | {"sde_steps": [1, 2], "share_initial_noise": True}
    reply = sdk.images.generate(prompt=PROMPT, n=2, extra_body=own)
    expected = grpc_client.rollout(PROMPT, num_outputs_per_prompt=2, **own)
    np.testing.assert_array_equal([opened(picture) for picture in reply.data], expected.pixels)
    assert [picture.log_probs for picture in reply.data] == expected.all_log_probs.tolist()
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
        ({"response_format": "url"}, openai.BadRequestError, "response_format", "b64_json"),
        ({"output_format": "gif"}, openai.BadRequestError, "output_format", "png, jpeg, webp"),
        ({"partial_images": 4}, openai.BadRequestError, "partial_images", "0 to 3"),
        ({"negative_promt": ""}, openai.BadRequestError, "negative_promt", "did you mean negative_prompt"),
        ({"latents": [[0.0]]}, openai.BadRequestError, "latents", "gRPC"),
        ({"model": "dall-e-3"}, openai.NotFoundError, "model", "/v1/models"),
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
