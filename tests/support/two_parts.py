"""A family whose state has a second part, and whose steps have three branches. Nothing outside this file knows it."""

import torch

from examples.custom_model import AuraFlow


class WithSound(AuraFlow):
    state_parts = ("audio",)

    def part_shape(self, name, request):
        return 3, request.width // 8

    def most_branches(self, request, prompts):
        return super().most_branches(request, prompts) + 1

    @classmethod
    def branches(cls, step):
        prompted, *others = super().branches(step)
        return [prompted, *others, step.inputs("silent", {"prompt_embeds": 0 * prompted.prompt["prompt_embeds"]})]

    @classmethod
    def combine(cls, step, velocities):
        *usual, silent = velocities
        guided = step.parts.split(super().combine(step, usual))
        return step.parts.join(guided | {"audio": 2 * guided["audio"] - step.parts.split(silent)["audio"]})

    @classmethod
    def velocity(cls, transformer, inputs):
        image = super().velocity(transformer, inputs)
        return {"": image, "audio": inputs.parts["audio"] * torch.tanh(image.mean((1, 2, 3)))[:, None, None]}
