"""SenseNova through the gateway and both services."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import flowtick
from tests.support import faulty_sensenova as faulty
from tests.support import forks
from tests.support.checks import refused, wait_until_idle
from tests.support.sensenova_cases import CASES, MODEL, NINE

PLAIN, THINK = CASES["plain"].keywords, CASES["think_closed"].keywords
# Requests that stay in a phase until they are cancelled, and the event that shows that they have reached it.
STAYING = {
    "prefill": (PLAIN | {"prompt": "x " * 15000}, lambda event: event.phase == "prepare"),
    "think": (THINK | {"seed": faulty.ENDLESS, "max_tokens": 16000}, lambda event: event.kind == "text"),
    "denoise": (PLAIN | {"num_inference_steps": 2000}, lambda event: event.phase == "denoise"),
}


@pytest.fixture(scope="module")
def client():
    serving = forks.serve(model=MODEL, pipeline="tests.support.faulty_sensenova:Pipeline", device="cpu", threads=1)
    with serving as stack, flowtick.Client(stack.address) as client:
        yield client


def reach(client, phase):
    keywords, reached = STAYING[phase]
    stream = client.stream(**keywords)
    next(filter(reached, stream))
    return stream


def assert_nothing_is_held(client):
    wait_until_idle(client)
    assert client.generate("a", modalities=["text"], max_tokens=1, seed=faulty.CENSUS).warnings == ["0"]


def test_the_nine_cases_match_vllm_omni_alone_and_all_at_once(client):
    alone = [client.generate(**case.keywords) for case in NINE.values()]
    with ThreadPoolExecutor(len(NINE)) as pool:
        together = list(pool.map(lambda case: client.generate(**case.keywords), NINE.values()))
    for case, first, second in zip(NINE.values(), alone, together, strict=True):
        case.check(first.text, first.pixels)
        assert first.text == second.text and np.array_equal(first.pixels, second.pixels)
    reasons = {name: result.finish_reason for name, result in zip(NINE, together, strict=True)}
    assert [reasons[name] for name in ("think_closed", "think_ended", "text")] == ["think_end", "stop", "length"]


def test_text_and_previews_stream_before_the_result(client):
    *events, last = client.stream(**THINK, preview_every=2)
    assert "".join(event.text for event in events if event.kind == "text") == last.result.text
    assert next(event for event in events if event.kind == "preview").image.size == (96, 64)


def test_a_request_denoises_at_every_tick_while_others_think(client):
    with reach(client, "think"), reach(client, "think") as thinking:
        steps = [event for event in client.stream(**PLAIN | {"num_inference_steps": 12}) if event.phase == "denoise"]
        thought = next(event for event in thinking if event.phase == "prepare" and event.tick > steps[-1].tick)
    assert steps[-1].step == 12 and len(steps) > 1
    assert len({event.tick - event.step for event in steps}) == 1
    assert thought.step > 12


def test_a_thought_that_ends_is_denoised_in_the_same_tick(client):
    events = list(client.stream(**THINK | {"seed": faulty.ENDLESS, "max_tokens": 6}))
    prepare, denoise = (next(e for e in events if e.phase == phase and e.step) for phase in ("prepare", "denoise"))
    last_prepare_tick = prepare.tick + prepare.total - prepare.step
    assert denoise.tick - (denoise.step - 1) == last_prepare_tick


@pytest.mark.parametrize("phase", STAYING)
def test_a_cancel_leaves_no_state_and_harms_no_neighbour(client, phase):
    with reach(client, phase) as cancelled, client.stream(**THINK) as neighbour:
        next(event for event in neighbour if event.phase == "prepare")
        cancelled.close()
        result = neighbour.result()
    CASES["think_closed"].check(result.text, result.pixels)
    reach(client, phase).close()  # with no request after it
    assert_nothing_is_held(client)


@pytest.mark.parametrize("phase", faulty.FAILS)
def test_a_failure_leaves_no_state_and_harms_no_neighbour(client, phase):
    def fail():
        with pytest.raises(flowtick.Error) as caught:
            client.generate(**THINK | {"seed": faulty.FAILS[phase], "max_tokens": 5})
        assert caught.value.code == grpc.StatusCode.INTERNAL

    # The two that stay are sure to share the failing request's batches; the third shows that no number changes.
    with reach(client, "think") as thinking, reach(client, "denoise") as denoising, client.stream(**THINK) as neighbour:
        fail()
        result = neighbour.result()
        now = max(event.tick for event in client.stream("a", modalities=["text"], max_tokens=1))
        assert all(any(event.tick > now for event in stream) for stream in (thinking, denoising))
    CASES["think_closed"].check(result.text, result.pixels)
    fail()  # with no request after it
    assert_nothing_is_held(client)


@pytest.mark.parametrize("field", ["prompt_ids", "negative_prompt_ids", "prompt_token_ids"])
@pytest.mark.parametrize("ids", [[0], 0, True, [5, 6]])
def test_token_ids_are_refused(client, field, ids):
    with refused(field):
        client.generate(**PLAIN | {"prompt": "a" if field.startswith("negative") else None, field: ids})


def test_an_empty_list_of_token_ids_is_absent(client):
    result = client.generate(**PLAIN, prompt_ids=[], negative_prompt_ids=[])
    CASES["plain"].check(result.text, result.pixels)


def test_a_stopped_request_resumes_to_the_same_image(client):
    latents = client.generate(**PLAIN, stop_step=2).latents
    assert np.array_equal(
        client.generate(**PLAIN, latents=latents, start_step=2).pixels, client.generate(**PLAIN).pixels
    )
