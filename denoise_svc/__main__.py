"""`python -m denoise_svc`: advances every live request by one prepare step or one denoise step a tick."""

import argparse
import fcntl
import os
from pathlib import Path
from typing import Any

from flowtick.errors import invalid
from flowtick.options import DenoiserOptions, ModelOptions, ServerOptions
from flowtick.service import process, server
from flowtick.service.model_thread import ModelThread


def claim_replica(folder: Path) -> int:
    """The lowest number that no living denoiser holds. The lock lasts as long as this process."""
    number = 0
    while True:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            fcntl.flock(os.open(folder / f"{number}.lock", os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            number += 1
        except OSError as error:
            raise invalid("replica_locks", f"{folder} cannot be written ({error.strerror}); give another") from None
        else:
            return number


async def main(flags: dict[str, Any]) -> None:
    serving, model, options = ServerOptions.pick(flags), ModelOptions.pick(flags), DenoiserOptions.pick(flags)
    server.check(serving)
    process.share_one_heap()
    replica = claim_replica(flags["replica_locks"]) if flags["replica_locks"] else flags["replica"]
    thread = ModelThread(model.tick_timeout)
    with process.loading():
        from denoise_svc.service import Denoiser, load  # after the checks, since torch takes seconds to import

        denoiser = Denoiser(thread, *await thread.call(load, model, options, replica))
    await process.first_to_end(server.serve(denoiser, serving), thread.call(denoiser.runner.run, thread.watched))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m denoise_svc", description=__doc__)
    card = parser.add_mutually_exclusive_group()
    card.add_argument("--replica", type=int, default=0, metavar="N", help="use the Nth GPU, counting round")
    card.add_argument("--replica-locks", type=Path, metavar="DIR", help="take the first N that is free in this folder")
    ModelOptions.add_flags(parser, "model")
    DenoiserOptions.add_flags(parser, "denoiser")
    process.run("denoiser", parser, main)
