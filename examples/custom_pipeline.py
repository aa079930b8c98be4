"""A pipeline of your own, with no weights: noise flows to the colour that the prompt names.

flowtick serve --pipeline examples.custom_pipeline:ColourPipeline
flowtick generate teal -o teal.png --server 127.0.0.1:50051
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import ImageColor

from flowtick import v1 as pb
from flowtick.errors import invalid, quote
from flowtick.pipeline import DenoiserHalf, Job, State


@dataclass(eq=False, kw_only=True)
class Painting(State):
    colour: torch.Tensor  # [3]
    image: torch.Tensor  # [H, W, 3], from 0 to 1 once finished


class ColourPipeline(DenoiserHalf[Painting]):
    # The gateway refuses whatever is not listed here, and fills in the defaults.
    capabilities = pb.Capabilities(
        methods=["generate"],
        parameters=["prompt", "height", "width", "num_inference_steps"],
        defaults=pb.Request(height=64, width=64, num_inference_steps=8, num_outputs_per_prompt=1),
        supports_pre_tokenized_prompt_ids=False,
        modalities=["image"],
        size_multiple=1,
    )

    def memory(self, job: Job) -> int:
        return 4 * 3 * job.request.height * job.request.width

    def start(self, job: Job) -> Painting:
        request = job.request
        try:
            colour = torch.tensor(ImageColor.getrgb(request.prompt)[:3]) / 255
        except ValueError:
            raise invalid("prompt", f"{quote(request.prompt)} is not a colour; try teal or #ff8800") from None
        noise = torch.randn(request.height, request.width, 3, generator=torch.Generator().manual_seed(request.seeds[0]))
        colour, noise = self.placement.upload(colour), self.placement.upload(noise)
        return Painting(job=job, samples=1, steps=request.num_inference_steps, colour=colour, image=noise)

    def denoise_step(self, batch: Sequence[tuple[Painting, int]]) -> list[torch.Tensor]:
        # A real model would run the whole batch in one pass here.
        moved = [state.image.lerp(state.colour, 1 / (state.steps - state.step)) for state, _ in batch]
        # State changes last: if the lines above raise, each request is tried again alone.
        for (state, _), image in zip(batch, moved, strict=True):
            state.image, state.step = image, state.step + 1
            state.samples = int(state.step < state.steps)
        return [image.sum() for image in moved]

    def decode(self, state: Painting) -> dict[str, torch.Tensor]:
        return {"pixels": (state.image[None] * 255).round().to(torch.uint8)}
