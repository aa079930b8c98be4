"""Eight thoughts at once through the gateway, against transformers' `generate` on each in turn."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import flowtick
from benchmarks.measure import Race
from benchmarks.rollouts import PROMPTS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64


def race(rounds: int) -> str:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(MODEL),
    )
    # Asked for a story, the model does not stop before the cap.
    prompts = [f"Write a long story about this: {prompt.split(',')[0]}" for prompt in PROMPTS[:8]]

    def baseline(_: int) -> list[str]:
        texts = []
        for prompt in prompts:
            turn = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(
                turn, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
            written = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[
                0, inputs["input_ids"].shape[1] :
            ]
            if len(written) < TOKENS:
                raise AssertionError(f"the answer to {prompt!r} ended early")
            texts.append(tokenizer.decode(written, skip_special_tokens=True))
        return texts

    with (
        flowtick.serve(MODEL, device="cpu", threads=torch.get_num_threads()) as stack,
        flowtick.Client(stack.address) as client,
    ):

        def ours(_: int) -> list[object]:
            outcomes = dict(client.generate_many(prompts, modalities=["text"], max_tokens=TOKENS))
            return [getattr(outcome, "text", outcome) for _, outcome in sorted(outcomes.items())]

        return str(Race.run(ours, baseline, np.testing.assert_equal, rounds))
