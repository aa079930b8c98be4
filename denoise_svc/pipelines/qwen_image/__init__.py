"""Qwen-Image's denoiser half."""

from denoise_svc.pipelines.qwen_image.pipeline import Pipeline

__all__ = ["Pipeline"]
