"""A description that agrees with itself, and not with its stock pipeline."""

from flowtick.models.qwen_image import QwenImage


class WrongVelocity(QwenImage):
    @classmethod
    def velocity(cls, transformer, inputs):
        return 0.9 * super().velocity(transformer, inputs)
