import openai
import pytest

import flowtick
from tests.support.checks import LORA
from tests.support.services import FAULTY


@pytest.fixture(scope="session")
def web():
    """The demo model, which misbehaves on request, with the HTTP front and one adapter."""
    flags = {"device": "cpu", "threads": 1, "pipeline": FAULTY.partition("=")[2]}
    with flowtick.serve(http_port=0, http_hosts="images.test", adapter={"style": LORA}, **flags) as stack:
        yield stack


@pytest.fixture(scope="session")
def grpc_client(web):
    with flowtick.Client(web.address) as client:
        yield client


@pytest.fixture(scope="session")
def sdk(web):
    with openai.OpenAI(base_url=f"http://{web.http_address}/v1", api_key="none", max_retries=0) as client:
        yield client
