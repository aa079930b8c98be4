"""A model's fingerprint, and whether a stored one names the model that is served."""

import hashlib
import json
from collections.abc import Mapping

from flowtick import v1 as pb


def of(digests: Mapping[str, str]) -> str:
    """From the digest of each part of a checkpoint that was loaded."""
    return hashlib.sha256(json.dumps(sorted(digests.items())).encode()).hexdigest()[:32]


def is_sampled(fingerprint: object) -> bool:
    """Whether a stored fingerprint is one of flowtick 0.1, which a denoiser works out only when it is asked to."""
    return isinstance(fingerprint, str) and len(fingerprint) == 16


def of_model(served: pb.Capabilities) -> list[str]:
    """Every fingerprint by which a stored file may name the model: today's first, and then the sampled ones."""
    return [served.fingerprint, served.sampled_fingerprint, *served.earlier_sampled_fingerprints]


def of_thinker(served: pb.Capabilities) -> list[str]:
    """As `of_model`, for the stack's thinker."""
    sampled = [served.thinker_sampled_fingerprint, *served.thinker_earlier_sampled_fingerprints]
    return [served.thinker_fingerprint, *sampled]
