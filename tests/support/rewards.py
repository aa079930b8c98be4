"""Rewards for examples/train_fsdp.py. The environment says where the second rank meets trouble."""

import itertools
import os
import signal
import threading

import psutil
from torch.optim.optimizer import register_optimizer_step_post_hook

_calls = itertools.count(1)
_steps = itertools.count()  # the script's first is an empty one, which makes the optimiser's state


def brightness(prompt, pixels, metadata):
    return pixels.reshape(len(pixels), -1).mean(1) * metadata.get("weight", 1)


def flat(prompt, pixels, metadata):
    return [1.0] * len(pixels)


def not_a_number(prompt, pixels, metadata):
    return [float("nan")] * len(pixels)


def with_stack(prompt, pixels, metadata):
    """It also says how many gateways this rank has started."""
    gateways = sum("gateway" in child.cmdline() for child in psutil.Process().children())
    return {"reward": brightness(prompt, pixels, metadata), "gateways": [gateways] * len(pixels)}


def unreliable(prompt, pixels, metadata):
    call = next(_calls)
    if _is_due("FAILING_CALL", call):
        raise ConnectionError("the reward server is down")
    if _is_due("SIGNALLED_CALL", call):
        _terminate()
    return {"brightness": brightness(prompt, pixels, metadata)}


def _is_due(trouble, number):
    return os.environ.get("RANK") == "1" and os.environ.get(trouble) == str(number)


def _terminate():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)


def _after_step(*_):
    if _is_due("SIGNALLED_STEP", next(_steps)):
        _terminate()


if "SIGNALLED_STEP" in os.environ:
    register_optimizer_step_post_hook(_after_step)


def loudness(prompt, pixels, metadata):
    assert metadata["audio_sample_rate"] == 16000
    return metadata["audio"].std((1, 2))
