"""A thinker that reasons before it answers, with the defaults that a stack may give it."""

import numpy as np
import pytest
import transformers

from denoise_svc.pipelines.causal_lm import chat
from flowtick import v1 as pb
from tests.support import services, tiny_models
from tests.support.checks import refused

QUICK = {"num_inference_steps": 2, "seed": 0}
ALWAYS_THINKS = tiny_models.CHAT_TEMPLATE + "assistant\n<think>{{ '\\n' }}"


@pytest.fixture(scope="module")
def client(bare_stages, tmp_path_factory):
    folder = tiny_models.write_language_model(tmp_path_factory.mktemp("thinker") / "model", "llama")
    marks = [transformers.AddedToken(mark, special=True) for mark in ("<think>", "</think>")]
    tiny_models.tokenizer(chat_template=ALWAYS_THINKS, extra_special_tokens=marks).save_pretrained(folder)
    with services.Services(forked=True) as running:
        flags = f"--model={folder}", "--pipeline=tests.support.reasoning:Parrot", "--device=cpu", "--threads=1"
        thinker = running.start("denoise_svc", *flags)
        defaults = "--default=think=true", "--default=max_tokens=60"
        yield running.client(running.gateway(bare_stages, f"--thinker={thinker.address}", *defaults))


def test_a_template_that_always_opens_a_thought_has_it_closed_for_a_rewrite_alone():
    tokenizer = tiny_models.tokenizer(chat_template=ALWAYS_THINKS)
    rewrite, answer = (chat.prompt_ids(tokenizer, pb.Request(prompt="a cat", think=think)) for think in (True, False))
    assert tokenizer.decode(rewrite).endswith("assistant\n<think>\n\n</think>\n\n")
    assert tokenizer.decode(answer).endswith("assistant\n<think>\n")


@pytest.mark.parametrize("written", ["not blue</think>\n\na red circle", "<think>not blue</think>a red circle"])
def test_only_the_answer_is_the_prompt(client, written):
    *events, last = client.stream(written, think=True, **QUICK)
    shown = ""
    for event in events:
        shown = "" if event.kind == "restart" else shown + (event.text or "")
    assert last.result.text == shown == "a red circle"
    assert np.array_equal(last.result.pixels, client.generate("a red circle", think=False, **QUICK).pixels)


@pytest.mark.parametrize("written", ["not blue</think> ", "<think>not blue"])
def test_reasoning_without_an_answer_is_refused(client, written):
    with refused("think", "no prompt"):
        client.generate(written, think=True, **QUICK)


def test_the_servers_defaults_reach_the_thinker(client):
    assert client.generate("hm</think>a red circle", **QUICK).text == "a red circle"
    assert client.generate("a red circle", think=False, **QUICK).text is None
    assert client.generate("hello", modalities=["text"]).text == "hello"
    assert client.capabilities().defaults.max_tokens == 60
    with refused("max_tokens", "after 60 tokens"):
        client.generate("red " * 80, **QUICK)
