"""Any Hugging Face causal language model, as a pipeline that only prepares."""

from denoise_svc.pipelines.causal_lm.pipeline import Pipeline

__all__ = ["Pipeline"]
