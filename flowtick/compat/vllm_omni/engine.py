"""The stand-in for `vllm_omni.Omni`."""

import contextlib
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from vllm_omni.inputs.data import OmniDiffusionSamplingParams
from vllm_omni.lora.request import LoRARequest
from vllm_omni.outputs import OmniRequestOutput

from flowtick.client.blocking import Client
from flowtick.client.result import Result
from flowtick.compat.vllm_omni import kv_cache, sampling
from flowtick.compat.vllm_omni import prompts as forms
from flowtick.errors import Error, invalid, quote
from flowtick.protocol.parameters import ROLLOUT_ONLY, conditioning_names, takes_token_ids


class Omni:
    def __init__(self, client: Client, concurrency: int = 16, transformers: Mapping[str, str] | None = None) -> None:
        """`transformers` says, by `lora_name`, which of Wan 2.2's two transformers a LoRA is for."""
        self._transformers = dict(transformers or {})
        self._client = client
        self._concurrency = concurrency
        self._loaded: dict[str, tuple[int, str]] = {}
        self._loading = threading.Lock()

    def generate(self, prompts: Any, sampling_params: Any = None) -> list[OmniRequestOutput]:
        """An output for each request, in order. The first failure cancels the rest, and is raised."""
        params = _one_stage(sampling_params)
        capabilities = self._client.capabilities()
        shared = sampling.keywords(params, capabilities)
        if params.lora_request is not None:
            shared["adapter"] = _adapter_name(params.lora_request)
        sources = []
        requests = []
        for prompt in forms.each(prompts):
            for own in forms.requests(prompt, takes_token_ids(capabilities)):
                extra_args = own.pop("extra_args", None)
                if sampling.is_video(capabilities) and own.get("modalities") == ["video"]:
                    del own["modalities"]
                sources.append(prompt)
                request = sampling.with_extra_args(shared | own, params.extra_args, extra_args)
                requests.append(sampling.with_own_defaults(request, capabilities))
        if params.lora_request is not None:
            self._load(params.lora_request)
        results = self._run(requests)
        names = conditioning_names(capabilities)
        return [_output(index, *pair, names) for index, pair in enumerate(zip(sources, results, strict=True))]

    def _run(self, requests: list[dict[str, Any]]) -> list[Result]:
        results: dict[int, Result] = {}
        for is_rollout, method in ((False, self._client.generate_many), (True, self._client.rollout_many)):
            chosen = [at for at, one in enumerate(requests) if any(name in one for name in ROLLOUT_ONLY) == is_rollout]
            with contextlib.closing(method([requests[at] for at in chosen], self._concurrency)) as finished:
                for index, result in finished:
                    if isinstance(result, Error):
                        result.add_note(f"in request {chosen[index]} of {len(requests)}")
                        raise result
                    results[chosen[index]] = result
        return [results[index] for index in range(len(requests))]

    def _load(self, lora: LoRARequest) -> None:
        """Send the adapter from this machine, unless this very one was sent and the stack still holds its name."""
        name = lora.lora_name
        source = (lora.lora_int_id, lora.lora_path)
        with self._loading:
            if lora.load_inplace or self._loaded.get(name) != source or name not in self._client.status().adapters:
                try:
                    self._client.load_adapter(name, lora.lora_path, transformer=self._transformers.get(name))
                except Error as error:
                    raise Error(f"lora_request: {error}", error.code, "lora_request") from None
                self._loaded[name] = source


def _one_stage(given: Any) -> OmniDiffusionSamplingParams:
    """vllm-omni also takes a list, with an entry for each stage."""
    params = given[0] if isinstance(given, list | tuple) and len(given) == 1 else given
    if not isinstance(params, OmniDiffusionSamplingParams | None):
        raise invalid("sampling_params", f"must be one OmniDiffusionSamplingParams, not {quote(given)}")
    return params or OmniDiffusionSamplingParams()


def _adapter_name(lora: Any) -> str:
    if not isinstance(lora, LoRARequest):
        raise invalid("lora_request", f"must be a LoRARequest, not {quote(lora)}")
    for name in ("tensorizer_config_dict", "is_3d_lora_weight"):
        if getattr(lora, name):
            raise invalid("lora_request", f"{name} is not supported; give a plain LoRA in safetensors")
    return lora.lora_name


def _output(index: int, prompt: Any, result: Result, conditioning: list[str]) -> OmniRequestOutput:
    tensors = result.torch()
    asked = result.parameters
    # A rollout's trajectory is its window, as in verl-omni's pipelines.
    prefix = "all" if result.sde_steps else "trajectory"
    extras: dict[str, Any] = {}
    if embeddings := {name: tensors[name] for name in conditioning if name in tensors}:
        extras["metadata"] = {"prompt_embeddings": embeddings}
    if result.text is not None:
        extras["text"] = result.text
    if result.kv_metadata:
        extras["past_key_values"] = kv_cache.to_layers(tensors["past_key_values"])
        extras["kv_metadata"] = result.kv_metadata
    if "fps" in asked:
        extras["fps"] = asked["fps"]
        extras.setdefault("metadata", {})["video"] = {"fps": asked["fps"]}
    decoded = tensors.get("trajectory_decoded")
    return OmniRequestOutput.from_diffusion(
        request_id=f"{index}_{result.request_id}",
        prompt=prompt,
        images=_media(result, tensors),
        latents=tensors.get("latents"),
        trajectory_latents=tensors.get(f"{prefix}_latents"),
        trajectory_timesteps=tensors.get(f"{prefix}_timesteps"),
        trajectory_log_probs=tensors.get("all_log_probs"),
        trajectory_decoded=None if decoded is None else list(decoded),
        multimodal_output=extras,
        custom_output={"flowtick": result},
        final_output_type="video" if "fps" in asked else asked["modalities"][0],
        metrics={"image_num": len(result.seeds)}
        | {name: asked.get(name) for name in ("width", "height", "num_inference_steps", "resolution")},
        stage_durations=result.stage_durations,
        peak_memory_mb=result.peak_memory_mb,
    )


def _media(result: Result, tensors: Mapping[str, Any]) -> list[Any]:
    output_type = result.parameters["output_type"]
    if output_type == "latent" and "latents" in tensors:
        return [tensors["latents"]]
    if output_type == "np" and "pixels" in tensors:
        return [result.pixels / np.float32(255)]
    return result.images
