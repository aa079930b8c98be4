"""An MP4 file depends on its frames alone."""

import os
import subprocess
import sys

ENCODE = """
import hashlib, os, sys
import numpy as np
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
from flowtick.media import mp4
for shape in (9, 32, 48, 3), (33, 144, 176, 3):
    first = np.random.default_rng(0).integers(0, 256, shape[1:], np.uint8)
    frames = np.stack([np.roll(first, shift, 1) for shift in range(shape[0])])
    print(hashlib.sha256(mp4.encode(frames, 8)).hexdigest())
"""


def test_the_same_frames_give_the_same_file_whatever_fresh_memory_holds_and_on_any_number_of_cores():
    found = set()
    for filling, cores in (0, 2), (1, 2), (128, 2), (0, 1):
        environment = os.environ | {"MALLOC_PERTURB_": str(filling)}  # glibc fills what malloc returns
        found.add(subprocess.check_output([sys.executable, "-c", ENCODE, str(cores)], env=environment))
    assert len(found) == 1
