"""Which adapters stay on a GPU. The meta device stands for one."""

import weakref

import pytest
import torch

from flowtick.device.placement import Placement
from flowtick.nn.adapters import Adapter, Residents
from flowtick.nn.updates import Changes, LowRank

BYTES = 2 * 8 * 4
MODEL = torch.nn.Sequential(torch.nn.Linear(8, 8))


def adapters(device, count, room):
    residents = Residents(Placement(torch.device(device), torch.float32), room * BYTES)
    changes = Changes({"0": [LowRank(torch.ones(1, 8), torch.ones(8, 1), 1.0)]})
    return [Adapter({"transformer": changes}, {"transformer": MODEL}, residents) for _ in range(count)]


def use(adapter):
    """Dead once its factors have left the device."""
    return weakref.ref(adapter.tensors().updates[MODEL[0]][0].down)


@pytest.mark.parametrize(("device", "staying"), [("meta", [0, 98, 99]), ("cpu", list(range(100)))])
def test_of_a_hundred_adapters_the_least_used_leave_a_gpu_and_come_back_when_needed(device, staying):
    loaded, copies = adapters(device, 100, room=3), []
    for adapter in loaded:
        copies.append(use(adapter))
        use(loaded[0])
    assert [index for index, copy in enumerate(copies) if copy() is not None] == staying
    assert use(loaded[1])().device.type == device


def test_an_adapter_larger_than_the_room_stays_while_it_is_used_and_an_unloaded_one_frees_its_room():
    (large,) = adapters("meta", 1, room=0.5)
    assert use(large)() is not None
    first, second, third = adapters("meta", 3, room=2)
    copy = use(first)
    use(second)
    del second
    assert use(third)() is not None and copy() is not None
