"""Sleep and wake, with the host standing in for the device."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from flowtick.device.host_copy import HostCopy
from tests.support.services import ROOT

CPU = torch.device("cpu")


def model():
    tied = torch.nn.Linear(3, 3)
    convolution = torch.nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last)
    half = torch.nn.Linear(3, 5).bfloat16()
    return torch.nn.Sequential(tied, tied, convolution, torch.nn.BatchNorm1d(3), half).requires_grad_(False)


def addresses(module):
    return {tensor.untyped_storage().data_ptr() for tensor in module.state_dict().values()}


def test_every_sleep_uses_one_buffer_and_every_wake_restores_values_and_strides():
    module = model()
    expected = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    host = HostCopy(module)
    buffers = set()
    for _ in range(2):
        host.sleep()
        buffers |= addresses(module)
        host.wake(CPU)
        assert len(buffers) == 1 and not buffers & addresses(module)
        torch.testing.assert_close(dict(module.state_dict()), expected, rtol=0, atol=0, check_stride=True)


def test_a_later_sleep_copies_only_after_a_change_is_announced():
    module = model()
    host = HostCopy(module)
    host.sleep()
    for announced in (False, True):
        host.wake(CPU)
        module[4].weight.fill_(7)
        if announced:
            host.mark_stale()
        host.sleep()
        assert bool((module[4].weight == 7).all()) == announced


def test_a_layer_that_is_replaced_in_sleep_survives():
    module = model()
    host = HostCopy(module)
    host.sleep()
    for shape in ((5, 3), (6, 3)):
        module[4] = torch.nn.Linear(*shape[::-1]).bfloat16().requires_grad_(False)
        module[4].weight.fill_(2)
        host.mark_stale()
        host.wake(CPU)
        host.sleep()
        assert (module[4].weight == 2).all()


def shared_files():
    """The inode of each shared buffer that this process has mapped."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "/memfd:flowtick-weights" in line}


def seeded():
    torch.manual_seed(0)
    return torch.nn.Sequential(model(), torch.nn.Linear(99, 99)).requires_grad_(False)


def test_replicas_with_the_same_weights_share_one_copy_which_no_update_or_other_model_can_change():
    program = "import tests.unit.test_host_copy as t; m = t.seeded(); t.HostCopy(m, shared=True).sleep()"
    command = [sys.executable, "-u", "-c", f"{program}; print(*t.shared_files()); input()"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        theirs = other.stdout.readline().split()
        same, updated, tuned = seeded(), seeded(), seeded()
        tuned[1].weight[-1, -1] += 1
        hosts = [HostCopy(module, shared=True) for module in (same, updated, tuned)]
        for host in hosts:
            host.sleep()
        assert list(shared_files()) == theirs
        other.kill()
    hosts[1].replace(updated[1].weight, torch.ones(99, 99))
    for host in hosts:
        host.wake(CPU)
    torch.testing.assert_close(same.state_dict(), seeded().state_dict(), rtol=0, atol=0)
    assert (updated[1].weight == 1).all() and tuned[1].weight[-1, -1] == same[1].weight[-1, -1] + 1
    hosts[1].replace(updated[1].weight, torch.zeros(99, 99))
    hosts[1].sleep()
    assert not updated[1].weight.any()
    del same, updated, tuned, hosts, host
    gc.collect()
    assert not shared_files()


@pytest.mark.parametrize("asleep", [False, True])
def test_an_update_of_most_weights_frees_the_first_copy_and_keeps_the_other_weights(asleep):
    module = seeded()
    host = HostCopy(module, shared=True)
    host.sleep()
    host.wake(CPU)
    host.replace(module[1].bias, torch.ones(99))
    assert shared_files()
    if asleep:
        host.sleep()
    host.replace(module[1].weight, torch.ones(99, 99))
    if asleep:
        host.wake(CPU)
    assert not shared_files()
    host.sleep()
    host.wake(CPU)
    torch.testing.assert_close(module[0].state_dict(), seeded()[0].state_dict(), rtol=0, atol=0)
    assert (module[1].weight == 1).all() and (module[1].bias == 1).all()
