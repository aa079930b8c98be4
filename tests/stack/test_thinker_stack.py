"""The thinker on real weights, in front of the demo model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import flowtick
from flowtick import training
from tests.support import forks
from tests.support.checks import refused

# They download a model.
pytestmark = pytest.mark.slow
THINKER = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    *("What is the capital of France?", "Hi!", "Name three colours.", "Translate 'cat' into Chinese."),
    *("What is 2 + 2?", "Write a haiku about rain.", "Reply with one emoji.", "Why is the sky blue? Be brief."),
]


@pytest.fixture(scope="module")
def client():
    with forks.serve(thinker=THINKER, device="cpu", threads=1) as stack, flowtick.Client(stack.address) as client:
        yield client


def test_greedy_text_equals_generate_alone_and_with_eight_at_once(client):
    tokenizer = transformers.AutoTokenizer.from_pretrained(THINKER, padding_side="left")
    stock = transformers.AutoModelForCausalLM.from_pretrained(THINKER, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    written = stock.generate(**inputs, max_new_tokens=12)[:, inputs["input_ids"].shape[1] :]
    expected = [
        (tokenizer.decode(row, skip_special_tokens=True), "stop" if tokenizer.eos_token_id in row else "length")
        for row in written.tolist()
    ]

    def answer(question):
        result = client.generate(question, modalities=["text"], max_tokens=12)
        return result.text, result.finish_reason

    assert {reason for _, reason in expected} == {"stop", "length"}
    assert answer(QUESTIONS[0]) == expected[0]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, QUESTIONS)) == expected


def test_the_rewrite_streams_ends_by_itself_and_is_the_images_prompt(client):
    *events, last = client.stream("a red circle", think=True, seed=0, num_inference_steps=2)
    pieces, result = [event.text for event in events if event.kind == "text"], last.result
    assert len(pieces) > 1 and "".join(pieces) == result.text
    assert result.text.startswith("A red circle, ") and result.finish_reason == "stop"
    assert np.array_equal(result.pixels, client.generate(result.text.strip(), seed=0, num_inference_steps=2).pixels)


def test_half_a_rewrite_makes_no_image(client):
    with refused("max_tokens"):
        client.generate("a red circle", think=True, max_tokens=2)


def test_token_ids_give_the_answer_of_their_text(client):
    chat = [{"role": "user", "content": "Hi!"}]
    ids = transformers.AutoTokenizer.from_pretrained(THINKER).apply_chat_template(chat, add_generation_prompt=True)
    by_ids = client.generate(prompt_ids=ids["input_ids"], modalities=["text"], max_tokens=3)
    assert by_ids.text == client.generate("Hi!", modalities=["text"], max_tokens=3).text != ""


@pytest.mark.parametrize("temperature", [None, 0.7])
def test_a_rollout_returns_the_rewrites_tokens_with_transformers_log_probs(client, temperature):
    keywords = {"think": True, "temperature": temperature, "seed": 0, "num_inference_steps": 2}
    result = client.rollout("a red circle", **keywords, text_logprobs=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(THINKER)
    assert tokenizer.decode(result.token_ids) == result.text + tokenizer.eos_token
    stock = transformers.AutoModelForCausalLM.from_pretrained(THINKER, dtype=torch.float32)
    with torch.no_grad():
        logits = stock(torch.tensor([[*result.text_prompt_ids, *result.token_ids[:-1]]])).logits[0]
    log_probs = (logits[-len(result.token_ids) :] / (temperature or 1)).log_softmax(-1)
    expected = log_probs[range(len(log_probs)), result.token_ids.tolist()]
    np.testing.assert_allclose(result.token_log_probs, expected, atol=1e-4, rtol=0)
    assert len(training.collate(result)) == 1
