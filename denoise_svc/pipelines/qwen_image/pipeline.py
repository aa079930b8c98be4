"""Qwen-Image behind the pipeline interface: what it takes, and how a tick's samples become passes of the model."""

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from denoise_svc.layers import kernels, lora_formats
from denoise_svc.layers.lora import Adapter, Lora
from denoise_svc.pipelines.qwen_image.group import Group, Move, kept_states
from denoise_svc.pipelines.qwen_image.layers import Layers, reading
from denoise_svc.pipelines.qwen_image.modulation import Modulation, Vectors
from denoise_svc.pipelines.qwen_image.sample import Sample
from denoise_svc.pipelines.qwen_image.schedule import Schedules
from denoise_svc.pipelines.qwen_image.transformer import Input, Transformer
from denoise_svc.pipelines.qwen_image.vae import Vae
from flowtick import parameters
from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint
from flowtick.device import Placement
from flowtick.host_copy import HostCopy
from flowtick.options import DenoiserOptions
from flowtick.pipeline import DenoiserHalf, Job

_NOT_TAKEN = {
    "guidance_scale": "Qwen-Image has no guidance embedding: use true_cfg_scale, with a negative prompt",
    "image": "it draws from text alone",
    "img_cfg_scale": "it draws from text alone",
    **dict.fromkeys(parameters.WRITING, "it writes no text: start the stack with --thinker"),
}
# On a CPU, a pass of about this many tokens keeps its activations in cache.
_CPU_PASS_TOKENS = 1024
Turn = tuple[Group, Sample]


class Pipeline(DenoiserHalf[Group]):
    layers_class = Layers

    def __init__(self, checkpoint: Checkpoint, placement: Placement, options: DenoiserOptions) -> None:
        super().__init__(checkpoint, placement, options)
        self._checkpoint, self._adapters = checkpoint, weakref.WeakSet[Adapter]()
        chosen = kernels.choose(placement, options.eager)
        self.layers = self.layers_class.load(checkpoint, placement, chosen, options.offload_modulation)
        self.transformer = Transformer(self.layers, options.attention)
        self.modulation = Modulation(self.layers)
        self._vectors = weakref.WeakKeyDictionary[Group, Vectors]()
        self.vae = Vae(checkpoint, placement, chosen, options.vae_tile_above)
        self._vae_on_host = HostCopy(self.vae)
        self.schedules = Schedules(checkpoint, placement.dtype)
        self.numerics = self.transformer.numerics + (
            f" tiles>{options.vae_tile_above}" if options.vae_tile_above else ""
        )
        size = checkpoint.config("flowtick.json").get("default_size", 1024)
        self.capabilities = pb.Capabilities(
            pipeline="qwen_image",
            methods=["generate", "rollout", "encode", "load_adapter", "update_weights"],
            parameters=[name for name in parameters.FIELDS if name not in _NOT_TAKEN],
            remedies=_NOT_TAKEN,
            supports_pre_tokenized_prompt_ids=True,
            modalities=["image"],
            size_multiple=2 * self.vae.stride,
            latent_channels=self.layers.config["in_channels"],
            embedding_width=self.layers.config["joint_attention_dim"],
            max_sequence_length=8192,
            uses_encoder=True,
            defaults=pb.Request(
                height=size,
                width=size,
                num_inference_steps=50,
                num_outputs_per_prompt=1,
                true_cfg_scale=4.0,
                cfg_normalize=True,
                max_sequence_length=1024,
                noise_level=0.7,
                sde_type="sde",
                sde_window_range=(0, 5),
                logprobs=True,
                include_logprob_normalizer=True,
                lora_scale=1.0,
            ),
        )

    def memory(self, job: Job) -> int:
        request, (rows, columns) = job.request, self._grid(job.request)
        self.schedules.of(request, rows * columns)  # which may refuse it
        wanted, start, stop = parameters.wanted(request, job.method), request.start_step, parameters.stop_step(request)
        states = len(kept_states(wanted, parameters.window(request) if job.method == "rollout" else (), start, stop))
        pictures = 1 + (states if "trajectory_decoded" in wanted else 0)
        # Kept states are copied into the result. Besides: the latents, two draws of noise and an estimate.
        latents = (2 * states + 4) * rows * columns * self.capabilities.latent_channels * 4
        prompts = sum(t.nbytes + t.shape[1] * self._row_bytes() for t in job.conditioning.values())
        modulation = self.modulation.held_bytes(request.num_inference_steps) if self.placement.cuda else 0
        return len(request.seeds) * (latents + pictures * 3 * request.height * request.width) + prompts + modulation

    def bytes_per_token(self) -> int:
        return 24 * self._row_bytes()

    def warm_up(self) -> None:
        request, side = pb.Request(), self.capabilities.size_multiple
        request.CopyFrom(self.capabilities.defaults)
        request.MergeFrom(pb.Request(height=4 * side, width=3 * side, num_inference_steps=1, seeds=[0]))
        embeds = torch.ones(1, 5, self.capabilities.embedding_width)
        group = self.start(Job(request, "generate", {"prompt_embeds": embeds, "negative_prompt_embeds": embeds}))
        self.denoise_step([(group, 1)])
        self.decode_part(group, 1)
        self.release(group)

    def start(self, job: Job) -> Group:
        request, grid = job.request, self._grid(job.request)
        lora = Lora(job.adapter, request.lora_scale) if job.adapter and request.lora_scale else None
        embeds = [
            job.conditioning[name] for name in ("prompt_embeds", "negative_prompt_embeds") if name in job.conditioning
        ]
        group = Group(
            job=job,
            placement=self.placement,
            grid=grid,
            schedule=self.schedules.of(request, grid[0] * grid[1]),
            prompts=[self.transformer.prompt(branch[0], grid, lora) for branch in embeds],
            lora=lora,
            modulation_lora=self.modulation.relevant(lora),
        )
        group.begin(self.capabilities.latent_channels)
        self._vectors[group] = Vectors(self.modulation, group.schedule.times, lora)
        return group

    def denoise_step(self, batch: Sequence[tuple[Group, int]]) -> list[Tensor]:
        turns = [(group, sample) for group, count in batch for sample in itertools.islice(group.line, count)]
        planned: dict[Sample, list[Move]] = {}
        for together in self._passes(turns):
            inputs = []
            for group, sample in together:
                vector = self._vectors[group].at(sample.step)
                inputs += [Input(group.latents(sample), prompt, vector) for prompt in group.prompts]
            velocities = iter(self.transformer.velocity(inputs, together[0][0].lora))
            for group, sample in together:
                planned[sample] = group.plan(sample, [next(velocities) for _ in group.prompts])
        witnesses: dict[Group, list[Tensor]] = {group: [] for group, _ in batch}
        for group, sample in turns:
            witnesses[group].append(planned[sample][0].after.sum())
            witnesses[group] += [move.log_prob for move in planned[sample] if move.log_prob is not None]
        stacked = [torch.stack(numbers) for numbers in witnesses.values()]
        for group, sample in turns:
            group.take(planned[sample])
        return stacked

    def _passes(self, turns: list[Turn]) -> Iterator[list[Turn]]:
        """Samples go through the model together if they have the same adapter and scale."""
        by_lora: dict[Lora | None, list[Turn]] = {}
        for turn in turns:
            by_lora.setdefault(turn[0].lora, []).append(turn)
        for alike in by_lora.values():
            if self.placement.deterministic:
                count = len(alike)
            else:
                tokens = sum(group.tokens for group, _ in alike)
                count = 1 if self.placement.cuda else min(-(-tokens // _CPU_PASS_TOKENS), len(alike))
            yield from (alike[len(alike) * i // count : len(alike) * (i + 1) // count] for i in range(count))

    def preview(self, group: Group) -> Tensor:
        return torch.stack([self.vae(sample.estimate, group.grid) for sample in group.outputs])

    def decode_part(self, group: Group, samples: int) -> bool:
        if group.pictures is None:
            group.lay_out_pictures()
        for _ in range(min(samples, len(group.undecoded))):
            latents, picture = group.undecoded.popleft()
            picture.copy_(self.vae(latents, group.grid))
        return bool(group.undecoded)

    def decode(self, group: Group) -> dict[str, Tensor]:
        return group.result()

    def release(self, group: Group) -> None:
        del self._vectors[group]
        for sample in group.outputs:
            sample.noise.cancel()

    def move(self, device: torch.device) -> None:
        self.modulation.clear()
        self.transformer.image_rope.cache_clear()
        for adapter in list(self._adapters):
            adapter.leave_device()
        self.layers.move(device)
        self._vae_on_host.move(device)

    def read_adapter(self, weights: Mapping[str, Tensor], config: pb.LoraConfig) -> Adapter:
        columns = self.layers.columns()
        shapes = {module: self.layers.shapes[f"{module}.weight"] for module in columns}
        adapter = Adapter(lora_formats.read(weights, config, shapes), columns, self.placement, self.layers.kernels)
        self._adapters.add(adapter)
        return adapter

    def read_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.layers.check(weights)

    def update_weights(self, weights: Mapping[str, Tensor | None]) -> None:
        self.modulation.clear()
        with reading(self._checkpoint) as original:
            self.layers.update(weights, original)

    def _grid(self, request: pb.Request) -> tuple[int, int]:
        return request.height // self.capabilities.size_multiple, request.width // self.capabilities.size_multiple

    def _row_bytes(self) -> int:
        return self.transformer.heads * self.transformer.head_dim * self.placement.dtype.itemsize
