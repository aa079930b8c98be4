"""Compiled C kernels are kept in the user's cache folder. Each start is a process, with the real compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from flowtick.nn import kernels

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
# Counts the libraries that it builds, and can pass for another compiler or processor.
COMPILER = """#!/bin/sh
case "$*" in *-shared*) echo >> "$(dirname "$0")/builds";; esac
exec cc "$@" $EXTRA
"""
# compiling.py runs by its path, since its package takes seconds to import torch.
START = """
import ctypes, pathlib, runpy, sys
if sys.argv[2] == "full":
    write = pathlib.Path.write_bytes
    pathlib.Path.write_bytes = lambda file, data: write(file, data[:99]) and write(pathlib.Path("/dev/full"), data)
library = runpy.run_path(sys.argv[1])["load"]("rowwise.c", "-DNUMBER_BYTES=4", *sys.argv[3:])
x, update, gate, y = ((ctypes.c_float * 1)(number) for number in (1, 2, 3, 0))
library.add_gated(x, update, gate, (ctypes.c_int64 * 1)(0), y, *[ctypes.c_int64(1)] * 3)
print(y[0])
"""


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.sources = shutil.copytree(Path(kernels.__file__).parent, folder / "sources")
        (folder / "builds").touch()
        (folder / "cc").write_text(COMPILER)
        (folder / "cc").chmod(0o755)
        self.environment = os.environ | {"CC": str(folder / "cc"), "XDG_CACHE_HOME": str(folder / "cache")}

    def start(self, *flags, at_once=1, disk="with room", **environment):
        """How many libraries were compiled. Each process must compute 1 + 2 × 3."""
        before = self.builds()
        command = [sys.executable, "-c", START, self.sources / "compiling.py", disk, *flags]
        options = {"env": self.environment | environment, "stdout": subprocess.PIPE, "text": True}
        started = [subprocess.Popen(command, **options) for _ in range(at_once)]
        assert [process.communicate()[0] for process in started] == ["7.0\n"] * at_once
        return self.builds() - before

    def builds(self):
        return (self.folder / "builds").stat().st_size

    def cached(self):
        return list(self.folder.glob("cache/flowtick/kernels/*"))


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_second_start_compiles_nothing_unless_the_source_flags_compiler_or_processor_changed(machine):
    assert [machine.start(), machine.start()] == [1, 0]
    assert machine.start("-O1") == 1
    assert machine.start(EXTRA="-U__GNUC_PATCHLEVEL__ -D__GNUC_PATCHLEVEL__=99") == 1
    assert machine.start(EXTRA="-mtune=generic -D__another_processor__") == 1
    with open(machine.sources / "vectors.h", "a") as header:
        header.write("\n")
    assert [machine.start(), machine.start()] == [1, 0]


def test_starts_at_the_same_time_leave_one_whole_library(machine):
    machine.start(at_once=4)
    assert len(machine.cached()) == 1
    assert machine.start() == 0


def test_a_damaged_library_is_never_loaded_and_is_replaced(machine):
    machine.start()
    (file,) = machine.cached()
    whole = file.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2], whole[:4096] + bytes(4096) + whole[8192:]):
        file.write_bytes(damaged)
        assert [machine.start(), machine.start()] == [1, 0]


def test_a_cache_that_is_full_or_cannot_be_written_costs_only_the_compiling(machine):
    assert machine.start(disk="full") == 1
    assert machine.cached() == []
    assert machine.start(XDG_CACHE_HOME="/proc") == 1  # which is read-only even for root
    assert machine.start(XDG_CACHE_HOME=str(machine.folder / "builds")) == 1


def test_the_cache_is_in_the_home_folder_by_default_and_private(machine):
    machine.start(XDG_CACHE_HOME="", HOME=str(machine.folder))
    (file,) = machine.folder.glob(".cache/flowtick/kernels/*.so")
    assert file.parent.stat().st_mode & 0o777 == 0o700
