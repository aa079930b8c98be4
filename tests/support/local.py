"""Admission and both stages of a pipeline in this process: a stack, without the seconds of starting one."""

import dataclasses

import numpy as np
import torch

import flowtick
from flowtick import v1 as pb
from flowtick.client import peft_model
from flowtick.client.kv_cache import metadata_as_dict
from flowtick.client.request import build
from flowtick.device.placement import Placement, to_torch
from flowtick.options import Limits
from flowtick.pipeline import Job
from flowtick.protocol import tensors
from flowtick.protocol.parameters import BULKY, PROMPTS, adapter_names, keywords, without
from gateway import conditioning
from gateway.admission import admit
from tests.support.ticker import Ticker, load_stages


@dataclasses.dataclass
class Started:
    message: pb.Job
    warnings: list
    state: object
    previews: list = dataclasses.field(default_factory=list)


class Local:
    def __init__(self, model, dtype=torch.float32, pipeline=None, device="cpu", deterministic=False, **options):
        placement = Placement(torch.device(device), dtype, deterministic, options.pop("offload", False))
        self.denoiser, self.encoder = load_stages(model, placement, pipeline, **options)
        with torch.no_grad():
            self.denoiser.warm_up()
        self.ticker = Ticker(self.denoiser)
        self.capabilities = self.denoiser.capabilities
        self.adapters = {}

    @property
    def calls(self):
        """How many samples have been through the model."""
        return self.ticker.totals["samples"]

    def load_adapter(self, name, weights, alpha=None):
        if peft_model.is_model(weights):
            weights = peft_model.adapter_tensors(weights)
        weights = {key: torch.as_tensor(tensor).detach().clone() for key, tensor in weights.items()}
        self.adapters[name] = self.denoiser.read_adapter(weights, pb.LoraConfig(alpha=alpha))

    @torch.no_grad()
    def update_weights(self, weights):
        """None stands for the checkpoint's own."""
        given = self.denoiser.read_weights({name: tensor for name, tensor in weights.items() if tensor is not None})
        self.denoiser.update_weights(given | {name: None for name, tensor in weights.items() if tensor is None})

    def generate(self, prompt=None, **parameters):
        return self.finish([self.start("generate", prompt=prompt, **parameters)])[0]

    def rollout(self, prompt=None, **parameters):
        return self.finish([self.start("rollout", prompt=prompt, **parameters)])[0]

    def encode(self, prompt=None, **parameters):
        return self._result(self.start("encode", prompt=prompt, **parameters), {})

    def decode(self, latents, **parameters):
        return self.finish([self.start("decode", latents=latents, **parameters)])[0]

    @torch.no_grad()
    def start(self, method, **parameters):
        admitted = admit(method, build(parameters), self.capabilities, None, Limits())
        message, warnings = admitted.job, admitted.warnings
        if method == "decode":
            return Started(message, warnings, self.ticker.start(Job(message.request, method)))
        if steps := self.encoder.caption(Job(message.request, method)):
            message.request.prompt = list(steps)[-1].text
        for prefix, prompt in self.encoder.prompts(Job(message.request, method), warnings).items():
            for name, tensor in self.encoder.encode(prompt).items():
                message.conditioning[prefix + name].CopyFrom(tensors.encode(tensors.as_array(tensor)))
        if method == "encode":
            return Started(message, warnings, None)
        named = {name: to_torch(tensors.decode(tensor)) for name, tensor in message.conditioning.items()}
        adapters = [self.adapters[name] for name in adapter_names(message.request)]
        return Started(message, warnings, self.ticker.start(Job(message.request, method, named, adapters)))

    def tick(self, requests, most_samples=1000):
        """Whether there was anything to do."""
        return self.ticker.advance([one.state for one in requests], most_samples)

    def finish(self, requests, most_samples=1000):
        results = []
        for one, made in zip(requests, self.ticker.finish([one.state for one in requests], most_samples), strict=True):
            one.previews = self.ticker.previews(one.state)
            self.ticker.forget(one.state)
            results.append(self._result(one, self.denoiser.placement.download(made)))
        return results

    def _result(self, started, arrays):
        request, served = started.message.request, self.capabilities
        prompts, left_out = conditioning.returned(started.message, self.capabilities)
        return flowtick.Result(
            tensors=arrays | prompts,
            parameters=keywords(without(request, *PROMPTS, *BULKY)),
            seeds=list(request.seeds),
            sigmas=np.array(started.state.sigmas if started.state else (), np.float32),
            sde_steps=list(started.state.sde_steps if started.state else ()),
            warnings=started.warnings,
            noise_scale=started.state.noise_scale if started.state else 1.0,
            pipeline=self.capabilities.pipeline,
            left_out=left_out,
            audio_sample_rate=served.audio.sample_rate if "audio" in arrays else None,
            numerics=metadata_as_dict(served.numerics) if served.HasField("numerics") else None,
        )
