"""vllm-omni's prompts, sampling parameters and outputs, served by a flowtick stack. Needs `flowtick[vllm-omni]`."""

from flowtick.compat.vllm_omni.engine import Omni

__all__ = ["Omni"]
