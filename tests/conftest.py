"""Stacks take seconds to start, so tests share them. A test that changes one's weights puts them back."""

import os

import pytest
import torch
from hypothesis import settings

import flowtick
from flowtick.checkpoint import DEMO
from tests.support import services
from tools import prompts

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.pop("FLOWTICK_TOKEN", None)
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def stack():
    """The demo model."""
    with flowtick.serve(device="cpu", threads=1) as running:
        yield running


@pytest.fixture(scope="session")
def client(stack):
    with flowtick.Client(stack.address) as connected:
        yield connected


@pytest.fixture(scope="session")
def stock_demo():
    """The demo model in stock diffusers. Copy a module before changing it."""
    from tools import reference

    return reference.load(DEMO)


@pytest.fixture(scope="session")
def ocr_prompts():
    return prompts.generate()


@pytest.fixture(scope="session")
def bare_stages():
    """An encoder and a denoiser that misbehaves on request, for gateways that tests start themselves."""
    with services.Services() as running:
        # A budget that does not depend on this machine's free memory.
        yield running.encoder(), running.denoiser(f"--memory-budget={2**40}")


@pytest.fixture
def running():
    with services.Services() as started:
        yield started
