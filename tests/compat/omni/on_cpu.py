"""vllm-omni's own Qwen-Image pipeline in this process. It has no CPU platform, so its blank one stands in."""

import contextlib
import json
import os
from pathlib import Path

import torch
from safetensors.torch import load_file
from vllm_omni.platforms.interface import UnspecifiedOmniPlatform as Platform

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
Platform.get_device_count = classmethod(lambda cls: 1)
Platform.set_device = classmethod(lambda cls, device: None)
Platform.get_diffusion_attn_backend_cls = classmethod(
    lambda cls, **_: "vllm_omni.diffusion.attention.backends.sdpa.SDPABackend"
)


@contextlib.contextmanager
def qwen_image(model: Path, scratch: Path, dtype=torch.float32):
    """Yields a function from a prompt and sampling parameters to the pipeline's output."""
    # These read the platform as they are imported.
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm_omni.diffusion.attention.backends.sdpa import SDPAImpl
    from vllm_omni.diffusion.config import set_current_diffusion_config
    from vllm_omni.diffusion.data import OmniDiffusionConfig, TransformerConfig
    from vllm_omni.diffusion.distributed import parallel_state
    from vllm_omni.diffusion.forward_context import set_forward_context
    from vllm_omni.diffusion.models.qwen_image.pipeline_qwen_image import QwenImagePipeline
    from vllm_omni.diffusion.request import OmniDiffusionRequest
    from vllm_omni.diffusion.worker.request_batch import DiffusionRequestBatch

    SDPAImpl.forward = SDPAImpl.forward_cuda  # which is plain torch
    shape = TransformerConfig.from_dict(json.loads((model / "transformer/config.json").read_text()))
    config = OmniDiffusionConfig(model=str(model), dtype=dtype, tf_model_config=shape)
    engine = VllmConfig(device_config=DeviceConfig(device="cpu"))
    with (
        set_current_vllm_config(engine),
        set_current_diffusion_config(config),
        set_forward_context(vllm_config=engine, omni_diffusion_config=config),
        torch.no_grad(),
    ):
        parallel_state.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        parallel_state.initialize_model_parallel(backend="gloo")
        pipeline = QwenImagePipeline(od_config=config).eval()
        weights = load_file(model / "transformer/diffusion_pytorch_model.safetensors")
        pipeline.load_weights((f"transformer.{name}", tensor) for name, tensor in weights.items())
        for module in pipeline.to(dtype).modules():
            if getattr(module, "quant_method", None):
                module.quant_method.process_weights_after_loading(module)

        def run(prompt, params):
            return pipeline.forward(DiffusionRequestBatch([OmniDiffusionRequest(prompt, params, "0")]))[0].output

        yield run
