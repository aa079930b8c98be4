"""A denoiser that restarts while its compiler has no room to write."""

import os
import signal

import pytest

import flowtick
from tests.support import services
from tests.support.checks import assert_same_bits, eventually, stages

# As cc behaves on a full disk, for as long as a file named `full` lies beside it.
COMPILER = """#!/bin/sh
[ -e "$(dirname "$0")/full" ] && echo "No space left on device" >&2 && exit 1
exec cc "$@"
"""


@pytest.mark.slow
def test_a_denoiser_never_comes_back_with_plain_kernels_and_recovers_when_there_is_room(running, tmp_path):
    services.program("cc")
    (compiler := tmp_path / "cc").write_text(COMPILER)
    compiler.chmod(0o755)
    flags = "--device=cpu", "--threads=1"
    launcher = running.run(*services.COMMAND, "serve", "--port=0", *flags, environment={"CC": str(compiler)})
    with flowtick.Client(launcher.address) as client:
        before = client.generate("a red circle", seed=0, num_inference_steps=2, output_type="latent")
        (tmp_path / "full").touch()
        os.kill(stages(client, "denoiser")[0].pid, signal.SIGKILL)
        eventually(lambda: "make room in TMPDIR" in launcher.log, seconds=120)
        (tmp_path / "full").unlink()
        assert_same_bits(client.generate("a red circle", seed=0, num_inference_steps=2, output_type="latent"), before)
