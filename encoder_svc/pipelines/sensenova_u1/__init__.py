"""SenseNova-U1's encoder half."""

from encoder_svc.pipelines.sensenova_u1.pipeline import Pipeline

__all__ = ["Pipeline"]
