"""SenseNova-U1's denoiser half."""

from denoise_svc.pipelines.sensenova_u1.pipeline import Pipeline

__all__ = ["Pipeline"]
