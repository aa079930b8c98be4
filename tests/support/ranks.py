"""Starts a module on two gloo ranks, as torchrun would, on loopback."""

import json
import os
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist

from tests.support import forks
from tests.support.services import ROOT


def run(module, *arguments, ranks=2):
    """What each rank gave to `report`."""
    with tempfile.TemporaryDirectory() as folder:
        shared = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(ranks), "MEETING": folder}
        command = [sys.executable, "-m", module, *map(str, arguments)]
        processes = [forks.Fork(command, cwd=ROOT, env=shared | {"RANK": str(rank)}) for rank in range(ranks)]
        try:
            assert [process.wait() for process in processes] == [0] * ranks
        finally:
            for process in processes:
                process.kill()
        return [json.loads((ROOT / folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def join():
    torch.set_num_threads(1)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{os.environ['MEETING']}/store", rank=rank, world_size=size)
    return rank


def report(value):
    with open(f"{os.environ['MEETING']}/{dist.get_rank()}.json", "w") as file:
        json.dump(value, file)
    dist.barrier()
    dist.destroy_process_group()


def torchrun(script, *flags, ranks=2):
    """The real launcher. It and the ranks meet through files, since a TCP store would listen on every address."""
    with tempfile.TemporaryDirectory() as folder:
        meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint={folder}/agent", "--rdzv-conf=store_type=file"
        launcher = sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        command = [*launcher, *meeting, script, f"--init-method=file://{folder}/ranks", *map(str, flags)]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
