import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from denoise_svc.text import Choice, Writer
from flowtick import v1 as pb
from flowtick.pipeline import Job, State
from tests.support.tiny_models import tokenizer

TOKENIZER = tokenizer()


def writer(max_tokens, temperature=0.0):
    generator = torch.Generator().manual_seed(0)
    return Writer(tokenizer=TOKENIZER, max_tokens=max_tokens, temperature=temperature, generator=generator, endings={})


def texts(tokens):
    state, pen = State(job=Job(pb.Request())), writer(len(tokens))
    for token in tokens:
        pen.write(Choice(token, 0.0), state)
        yield state.text


def test_a_character_is_shown_only_once_its_last_byte_is_written():
    assert list(texts(TOKENIZER.encode("a猫b"))) == ["a", "a", "a", "a猫", "a猫b"]


@given(st.lists(st.integers(0, 399), min_size=1, max_size=40))
def test_the_pieces_add_up_to_the_whole_decoded_at_once(tokens):
    assert list(texts(tokens))[-1] == TOKENIZER.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(("temperature", "shares"), [(1, [0.2, 0, 0.8]), (2, [1 / 3, 0, 2 / 3]), (1e-300, [0, 0, 1])])
def test_tokens_are_sampled_in_proportion_to_their_tempered_probability(temperature, shares):
    pen, logits = writer(2000, temperature), torch.tensor([0.2, 0, 0.8]).log()
    while pen.remaining:
        pen.tokens.append(int(pen.choose(logits)[0]))
    assert [pen.tokens.count(token) / 2000 for token in range(3)] == pytest.approx(shares, rel=0.1)
