"""What every flow model gets: the plan, noise, the schedule, solvers, the group as a tree, and its outputs."""

from denoise_svc.sampler.pipeline import Sampler

__all__ = ["Sampler"]
