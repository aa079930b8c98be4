"""The gateway's own framing of a job's tensors, against protobuf's."""

import numpy as np
import pytest

from flowtick import v1 as pb
from flowtick.protocol import tensors
from gateway.conditioning import EncodedJob, Recent


@pytest.mark.parametrize("size", [0, 1, 127, 128, 2**14 - 1, 2**14, 2**21])
def test_protobuf_reads_the_tensors_that_were_framed_into_a_job(size):
    given = {"negative_prompt_embeds": tensors.encode(np.ones((1, 2), np.float32))}
    message = pb.Job(request_id="7", request=pb.Request(prompt="é"), conditioning=given)
    encoded = {"bytes": np.arange(size).astype(np.uint8), "größe": np.arange(6).reshape(2, 3).T.astype("bfloat16")}
    found = pb.Job.FromString(EncodedJob(message, encoded).serialise())
    message.MergeFrom(pb.Job(conditioning={name: tensors.encode(array) for name, array in encoded.items()}))
    assert found == message


def test_the_recent_tensors_take_a_small_share_of_the_queues_bytes():
    recent = Recent(max_queue_bytes=2**25)
    for key in (b"a", b"b", b"c"):
        recent.add(key, {"embeds": np.zeros(400_000, np.uint8)})
    recent.add(b"large", {"embeds": np.zeros(2**20, np.uint8)})
    assert [key for key in (b"a", b"b", b"c", b"large") if recent.get(key)] == [b"b", b"c"]
