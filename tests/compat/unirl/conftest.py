"""`make test-unirl` runs these tests, in UniRL's environment. Any other run leaves them out."""

import functools
import importlib.metadata
import os
import secrets
import tempfile
from pathlib import Path

import pytest

# By its distribution, since this folder would pass for a package of that name.
collect_ignore_glob = [] if list(importlib.metadata.distributions(name="unirl")) else ["*"]
HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of one of `checkpoints.FAMILIES`."""
    from tests.compat.unirl.checkpoints import FAMILIES

    @functools.cache
    def written(name):
        folder = tmp_path_factory.mktemp("unirl") / "model"
        FAMILIES[name].write(folder)
        return folder

    return written


@pytest.fixture(scope="session")
def model(checkpoint):
    return checkpoint("sd3.5")


@pytest.fixture(scope="session")
def environment():
    """For a job that starts a Ray of its own, on loopback."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # a short path, for Ray's sockets
        # Without this file Ray asks the clouds' metadata servers where it runs, even with usage reporting off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        yield os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps Ray on loopback
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "WANDB_MODE": "disabled",
            "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parents[2])]),
        }
