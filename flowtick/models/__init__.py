"""A description of each family of flow models: what its encoder, its denoiser and a trainer must agree on."""

from flowtick.models.base import FlowModel
from flowtick.models.inputs import Inputs, SampleStep, Scales
from flowtick.models.prompt import Prompt

__all__ = ["FlowModel", "Inputs", "Prompt", "SampleStep", "Scales"]
