"""`python -m denoise_svc`: advances every live request by one prepare step or one denoise step a tick."""

import argparse
from typing import Any

from flowtick.options import DenoiserOptions, ModelOptions, ServerOptions
from flowtick.service import process, server
from flowtick.service.model_thread import ModelThread


async def main(flags: dict[str, Any]) -> None:
    serving, model, options = ServerOptions.pick(flags), ModelOptions.pick(flags), DenoiserOptions.pick(flags)
    server.check(serving)
    process.keep_freed_memory()
    from denoise_svc.service import Denoiser, load  # after the checks, since torch takes seconds to import

    thread = ModelThread(model.tick_timeout)
    denoiser = Denoiser(thread, *await thread.call(load, model, options, flags["replica"]))
    await process.first_to_end(server.serve(denoiser, serving), thread.call(denoiser.runner.run, thread.watched))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m denoise_svc", description=__doc__)
    parser.add_argument("--replica", type=int, default=0, metavar="N", help="use the Nth GPU, counting round")
    ModelOptions.add_flags(parser, "model")
    DenoiserOptions.add_flags(parser, "denoiser")
    process.run("denoiser", parser, main)
