"""What a batch's results depend on in the stack that makes them, under the names that batch.json gives it."""

from collections.abc import Mapping
from typing import Any

from flowtick import v1 as pb
from flowtick.batch.plan import Plan
from flowtick.protocol import fingerprints
from flowtick.protocol.parameters import TABLE, keywords


def model(served: pb.Capabilities) -> dict[str, Any]:
    """Which checkpoints are served."""
    return {
        "pipeline": served.pipeline,
        "fingerprint": served.fingerprint,
        "dtype": served.dtype,
        "thinker": served.thinker_fingerprint or None,
    }


def model_as_stored(served: pb.Capabilities, stored: Mapping[str, Any]) -> dict[str, Any]:
    """As `model`, but with a folder's own fingerprints where they name the served checkpoints."""
    record = model(served)
    for name, known in (("fingerprint", fingerprints.of_model(served)), ("thinker", fingerprints.of_thinker(served))):
        if stored.get(name) and stored[name] in known:
            record[name] = stored[name]
    return record


def flags(served: pb.Capabilities, plan: Plan) -> dict[str, Any]:
    """The flags that change results, and the defaults that the batch's rows may take. None stands for unset."""
    return {
        "exact": served.numerics.exact if served.HasField("numerics") else None,
        "quantization": served.numerics.quantization or None,
        "deterministic": served.deterministic or None,
        "vae_tile_above": served.vae_tile_above or None,
        "patch": {name: change for name, change in served.numerics.structure.items() if ".config." not in name} or None,
        "defaults": _defaults(served, plan),
    }


def weights(status: pb.Status, adapters: set[str]) -> dict[str, Any]:
    """The content of the base weights, and of those adapters."""
    used = {adapter.name: adapter.digest for adapter in status.adapter_details if adapter.name in adapters}
    return {"base_weights": status.base_digest or None, "adapters": used or None}


def _defaults(served: pb.Capabilities, plan: Plan) -> dict[str, Any]:
    values = {}
    if plan.method == "generate" and served.guidance.HasField("negative_prompt"):
        values["negative_prompt"] = served.guidance.negative_prompt
    values |= keywords(served.defaults)
    if any(plan.given(index).get("image") for index in range(len(plan.rows))):
        values |= keywords(served.input_images.defaults)
    used = {}
    for name, value in values.items():
        overridden = name != "extra_args" and plan.flags.get(name) is not None
        if plan.method in TABLE[name].methods and not overridden:
            used[name] = value
    return used
