"""Stacks take seconds to start, so tests share them. A test that changes one's weights puts them back."""

import contextlib
import datetime
import gc
import os
import tempfile

import pytest
import torch

import flowtick
from flowtick.checkpoint import DEMO
from tests.support import services
from tools import prompts

# The GPU tests run on machines that have pytest and no other tool for tests.
with contextlib.suppress(ImportError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")
os.environ.pop("FLOWTICK_TOKEN", None)
# Several stacks share the cores, and a thread that spins keeps another's from its work.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
torch.set_num_threads(1)
LONGEST_FILES = ("contract", "gpu_benchmark", "distributed_training", "gpu_path", "example", "layouts", "faults")


def pytest_configure(config):
    """One folder of tiny checkpoints for the run. Its workers, and the processes that tests start, inherit it."""
    if "FLOWTICK_TEST_CHECKPOINTS" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="flowtick-checkpoints-")
        config.add_cleanup(folder.cleanup)
        os.environ["FLOWTICK_TEST_CHECKPOINTS"] = folder.name


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` reads only the files that have such tests, since the others import packages that it does not need."""
    if config.getoption("markexpr") != "gpu":
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return not any(file.suffix == ".py" and "pytest.mark.gpu" in file.read_text() for file in files) or None


def pytest_collection_modifyitems(items):
    """The longest files first, so that parallel workers end together."""

    def order(item):
        return item.path.stem.removeprefix("test_") not in LONGEST_FILES, item.path.parent.name != "stack"

    items.sort(key=order)


def pytest_collection():
    """Collecting imports millions of objects that are never freed, and the collector would keep scanning them."""
    gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def gradients():
    """A stage turns them off for its thread, which here is every later test's."""
    with torch.enable_grad():
        yield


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
    with services.Services(forked=True) as running:
        # A budget that does not depend on this machine's free memory.
        yield running.encoder(), running.denoiser(f"--memory-budget={2**40}")


@pytest.fixture
def running():
    with services.Services() as started:
        yield started


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """For localhost, with key.pem beside it."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    folder, key = tmp_path_factory.mktemp("tls"), ec.generate_private_key(ec.SECP256R1())
    name, now = x509.Name.from_rfc4514_string("CN=localhost"), datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False).sign(
        key, hashes.SHA256()
    )
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(signed.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / "cert.pem"
