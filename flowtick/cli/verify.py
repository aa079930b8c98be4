"""Check a model on this machine: parity with the stock pipeline, batch invariance, drift and speed."""

import argparse
from typing import Any

from flowtick import options
from flowtick.cli.terminal import inert, interrupt_on_signals
from flowtick.errors import Error

_SAMPLING = {
    "height": "(default: at most 512)",
    "width": "(default: at most 512)",
    "num_inference_steps": "(default: 10)",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    options.ModelOptions.add_flags(parser, "model", only=("model", "pipeline", "device", "dtype", "threads"))
    options.StackOptions.add_flags(parser, "stack", only=("encoder_device",))
    options.DenoiserOptions.add_flags(
        parser, "denoiser", only=("attention", "eager", "offload_modulation", "quantization")
    )
    group = parser.add_argument_group("parameters")
    for name, text in _SAMPLING.items():
        group.add_argument("--" + name.replace("_", "-"), type=int, default=argparse.SUPPRESS, metavar="INT", help=text)


def run(flags: dict[str, Any]) -> None:
    from flowtick.verify import Verification

    interrupt_on_signals()
    sampling = {name: flags.pop(name) for name in _SAMPLING if name in flags}
    verification = Verification(flags, sampling)
    print(inert(verification.heading()), "\n\n| Check | Found | Limit | |\n|---|---|---|---|", sep="", flush=True)
    failed = []
    for check in verification.run():
        verdict = {True: "ok", False: "**FAILED**", None: ""}[check.passed]
        print(f"| {check.name} | {check.found} | {check.limit} | {verdict} |", flush=True)
        if check.passed is False:
            failed.append(check.name)
    if failed:
        raise Error(f"{len(failed)} of the checks failed; paste this table into a bug report")
