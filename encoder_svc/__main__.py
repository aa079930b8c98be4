"""`python -m encoder_svc`: turns text or token IDs into embeddings."""

import argparse
import os
from typing import Any

from flowtick.options import EncoderOptions, ModelOptions, ServerOptions
from flowtick.service import heap, process, server, succession
from flowtick.service.model_thread import ModelThread


async def main(flags: dict[str, Any]) -> None:
    serving = ServerOptions.pick(flags)
    model = ModelOptions.pick(flags)
    options = EncoderOptions.pick(flags)
    server.check(serving)
    # Decoded images and their files go back to the system, so that the budget bounds what the process holds.
    heap.share_one_heap()
    heap.reuse_message_buffers()
    # Between prompts, its threads would spin on the cores that a denoiser needs. OpenMP reads this as torch loads.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    thread = ModelThread(model.tick_timeout)
    with process.loading():
        from encoder_svc.service import Encoder
        from flowtick.device.placement import avoid_attention_plans

        avoid_attention_plans()
        encoder = await thread.call(Encoder, thread, model, options)
    await process.first_to_end(server.serve(encoder, serving), succession.follow(encoder.identity, flags))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m encoder_svc", description=__doc__)
    succession.add_flag(parser)
    ModelOptions.add_flags(parser, "model")
    EncoderOptions.add_flags(parser, "encoder")
    process.run("encoder", parser, main)
