"""A flow model behind the pipeline interface: a tick's nodes go through its transformer, and become their children."""

import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from denoise_svc.ranks.leader import Leader
from denoise_svc.ranks.rank import Rank
from denoise_svc.sampler import capabilities, outputs, source
from denoise_svc.sampler.decoding import Decoding, Pieces, to_pixels
from denoise_svc.sampler.group import Group, Node, Output
from denoise_svc.sampler.noise import Noise
from denoise_svc.sampler.plan import Plan
from denoise_svc.sampler.schedule import Schedule, Schedules
from denoise_svc.sampler.vae_cost import VaeCost
from flowtick import sde
from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint
from flowtick.device.placement import Placement, to_torch
from flowtick.errors import invalid
from flowtick.media import mp4
from flowtick.models import FlowModel, Inputs, building, registry
from flowtick.models.base import WARM_UP_GRID
from flowtick.models.transformer import guided_velocities
from flowtick.nn.adapters import lora_of
from flowtick.options import DenoiserOptions
from flowtick.pipeline import MOST_PREVIEWS, DenoiserHalf, Job
from flowtick.protocol import parameters, tensors
from flowtick.protocol.parameters import AUDIO

# A rollout that resumes at a late step must first draw, and drop, the noise of those before it. A tick draws this
# many such numbers, in a few milliseconds; a small draw counts as _LEAST_DRAW.
_CATCH_UP_NUMBERS = 2**19
_LEAST_DRAW = 2**11
# The warm-up prepares attention for sequences of up to this many times the default size.
_PLANNED_SIZES = 8
_MOST_PLANNED_TOKENS = 2**17
# Of a clip that is decoded whole, a preview takes only the start.
_PREVIEWED_LATENT_FRAMES = 2
_OF_MOVES = {"all_next_latents", "all_means", "all_velocities"}


class Sampler(DenoiserHalf[Group]):
    uses_family_encoder = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        options: DenoiserOptions,
        family: type[FlowModel] | None = None,
    ) -> None:
        super().__init__(checkpoint, placement, options)
        family = family or registry.built_in(checkpoint)
        if family is None:
            raise invalid("model", "is of no family that the sampler knows; give a FlowModel as --pipeline")
        self.model = family(checkpoint)
        self.schedules = Schedules(self.model)
        self.capabilities = capabilities.of(self.model)
        building.check_heads(self.model, options)
        self.rank = (Rank if options.devices == 1 else Leader)(self.model, placement, options)
        self.capabilities.numerics.CopyFrom(self.rank.numerics)
        if "vae" in self.model.parts:
            self.model.prepare_vae(self.rank.bound.ops.kernels)
        self._tile_above = options.vae_tile_above
        self.vae_cost = self.measure_vae(options.vae_tile_above)
        self.audio_cost = self._measure_audio()
        if options.vae_tile_above:
            self.numerics = f"tiles>{options.vae_tile_above}"

    def measure_vae(self, tile_above: int | None) -> VaeCost:
        if "vae" not in self.model.parts:
            return VaeCost()
        served = self.capabilities
        request = pb.Request(height=2 * served.size_multiple, width=2 * served.size_multiple)
        if served.HasField("frames"):
            setattr(request, served.frames.count, 1 + served.frames.stride)
        latents = self.placement.upload(torch.zeros(self._shape(request)))
        pieces = self._pieces(latents, request.height, request.width)
        weights = self.model.count_parameters("transformer")
        whole = self.model.decodes_whole_clips
        pixels = request.height * request.width * (parameters.frames(served, request) if whole else 1)
        return VaeCost.measure(self.model.parts["vae"], pieces, pixels, weights, tile_above, whole)

    def _measure_audio(self) -> VaeCost:
        """Its "pixels" are the sound's latents in time."""
        if not self.model.audio_decoders:
            return VaeCost()
        shape = parameters.audio_shape(self.capabilities, pb.Request(num_frames=1, fps=4))
        pieces = self.model.decode_audio(self.placement.upload(torch.zeros(shape)))
        decoders = torch.nn.ModuleList(self.model.parts[name] for name in self.model.audio_decoders)
        return VaeCost.measure(decoders, pieces, shape[1], self.model.count_parameters("transformer"), whole=True)

    def memory(self, job: Job) -> int:
        request = job.request
        if request.output_type == "mp4":
            mp4.library()
        pixels = parameters.pixel_shape(self.capabilities, request)
        vae_bytes = self.vae_cost.held_bytes(*self._decoded_size(job))
        if length := self._audio_length(job):
            vae_bytes += self.audio_cost.held_bytes(length, 1)
            vae_bytes += 2 * request.num_outputs_per_prompt * parameters.audio_bytes(self.capabilities, request)
        if job.method == "decode":
            return 2 * len(request.latents.data) + 2 * request.num_outputs_per_prompt * math.prod(pixels) + vae_bytes
        # The latest window leaves the most steps. Making the schedule may refuse the job.
        latest = request.sde_window_range[1] - request.sde_window_size if request.sde_window_range else 0
        plan = self._plan(job, latest)
        states = len(plan.kept_states) + len(plan.window) * len(plan.wanted & _OF_MOVES)
        images = 1 + (len(plan.kept_states) if "trajectory_decoded" in plan.wanted else 0)
        # What is kept is copied into the result. Besides: the latents, their noise and two estimates; and UniPC's past.
        working = 4 + (plan.schedule.unipc.config.solver_order + 1 if plan.schedule.unipc else 0)
        if request.HasField("strength"):
            working += 4  # the source of img2img, and its draws
        latent_bytes = (2 * states + working) * 4 * math.prod(self._parts(job).shape)
        image_bytes = 2 * images * math.prod(pixels)
        if request.preview_every:  # the latest, those that wait for the reader, and the one that is being sent
            image_bytes += (MOST_PREVIEWS + 2) * math.prod(pixels[-3:])
        prompt_bytes = sum(tensor.nbytes for tensor in job.conditioning.values())
        prompt_bytes += self._prompt_tokens(job) * self.rank.cached_bytes
        return len(request.seeds) * (latent_bytes + image_bytes) + prompt_bytes + vae_bytes

    def working_memory(self, job: Job) -> int:
        of_audio = self.audio_cost.working_bytes(self._audio_length(job), 1)
        return max(self.vae_cost.working_bytes(*self._decoded_size(job)), of_audio)

    def bytes_per_token(self) -> int:
        return self.rank.token_bytes

    def warm_up(self) -> None:
        served = self.capabilities
        request = parameters.without(served.defaults, "sigmas")
        pixels = request.height * request.width or served.input_images.pixels
        usual_tokens = parameters.latent_frames(served, request) * pixels // served.size_multiple**2
        self.rank.warm_up(min(_PLANNED_SIZES * usual_tokens, _MOST_PLANNED_TOKENS))
        height, width = (tokens * served.size_multiple for tokens in WARM_UP_GRID)
        request.MergeFrom(pb.Request(height=height, width=width, num_inference_steps=1, seeds=[0]))
        if served.HasField("frames"):
            setattr(request, served.frames.count, 1)
        prompt = self.model.example_prompt(served)
        negative = {parameters.NEGATIVE + name: tensor for name, tensor in prompt.items()}
        group = self.start(Job(request, "generate", prompt | negative if served.HasField("guidance") else prompt))
        self.denoise_step([(group, 1)])
        self.decode(group)

    def start(self, job: Job) -> Group:
        if job.method == "decode":
            return self._finished(job)
        job, image = source.split(job, self.placement)
        request = job.request
        parts = self._parts(job)
        noises = [Noise(seed, request, self.model, parts) for seed in request.seeds]
        plan = self._plan(job, noises[0].window_start())
        roots = [Node(run, plan.steps.start) for run in plan.roots()]
        first_frame = job.conditioning.get(parameters.FIRST_FRAME)
        preview_pieces = self.vae_cost.whole_pieces or (2 if self._preview_frame(job) else 1)
        group = Group(
            job=job,
            placement=self.placement,
            plan=plan,
            parts=parts,
            prompts=self.prompts(job),
            lora=lora_of(job.adapters, parameters.lora_scales(request)),
            outputs=[Output(noise) for noise in noises],
            pending=deque(roots),
            call_tokens=self.call_tokens(job),
            preview_tokens=preview_pieces * self.vae_cost.tokens(request.height * request.width, self._previewed(job)),
            source=image,
            first_frame=None if first_frame is None else self.placement.upload(first_frame[0]),
        )
        if request.HasField("latents"):
            given = self._given_latents(request, parts)
            for root in roots:
                root.latents = group.with_first_frame(given[root.outputs[0] % len(given)])
        return group

    def prompts(self, job: Job) -> dict[str, Tensor]:
        """The named tensors that the job's steps read. The floats are on the device."""
        placement = self.placement
        uploaded = {}
        for name, tensor in job.conditioning.items():
            uploaded[name] = placement.upload(tensor.to(placement.dtype)) if tensor.is_floating_point() else tensor
        return uploaded

    def call_tokens(self, job: Job) -> int:
        """What one sample's step costs of the tick's budget."""
        branches = self.model.most_branches(job.request, job.conditioning)
        frames = parameters.latent_frames(self.capabilities, job.request)
        audio_tokens = parameters.audio_shape(self.capabilities, job.request)[1]
        return branches * (frames * self._image_tokens(job.request) + audio_tokens) + self._prompt_tokens(job)

    def prepare_steps_remaining(self, group: Group) -> int:
        """Ticks of catching up on noise. The last tick's worth is left to the first step."""
        if group.step or group.plan.last_noisy_step < 0:
            return 0
        behind = sum(max(group.plan.steps.start + 1 - output.noise.draws, 0) for output in group.outputs)
        return (behind - 1) // self._catch_up_draws(group) if group.plan.steps.start and behind else 0

    def prepare_step(self, groups: Sequence[Group]) -> None:
        for group in groups:
            left = self._catch_up_draws(group)
            start = group.plan.steps.start
            for output in group.outputs:
                noise = output.noise
                draws = min(start + 1 - noise.draws, left)
                if draws > 0:
                    noise.skip(draws)
                    left -= draws

    def denoise_step(self, batch: Sequence[tuple[Group, int]]) -> list[Tensor]:
        turns = [(group, node) for group, count in batch for node in itertools.islice(group.pending, count)]
        steps = [group.sample_step(node) for group, node in turns]
        velocities = guided_velocities(type(self.model), steps, partial(self._velocities, len(steps)))
        planned = []
        finite_checks: dict[Group, list[Tensor]] = {group: [] for group, _ in batch}
        for (group, node), velocity in zip(turns, velocities, strict=True):
            children = group.children(node, velocity)
            planned.append(children)
            finite_checks[group].append(group.latents(children[0]).sum())
            for child in children:
                if child.move and child.move.log_prob is not None:
                    finite_checks[group].append(child.move.log_prob)
            if group.previews_after(node.step):
                self._make_preview(group, node.outputs, children[0])
        stacked = [torch.stack(numbers) for numbers in finite_checks.values()]
        # Nothing can fail from here on.
        for (group, _), children in zip(turns, planned, strict=True):
            group.take(children)
        return stacked

    def preview(self, group: Group) -> Tensor:
        return torch.stack([output.preview for output in group.outputs if output.preview is not None])

    def decode_demand(self, group: Group) -> tuple[int, int]:
        request = group.job.request
        # A sample's first piece is one frame, and each later one is `stride` frames.
        stride = self.capabilities.frames.stride or 1
        frames = parameters.frames(self.capabilities, request)
        pieces = outputs.count_to_decode(group) * ((frames - 1) // stride + 1)
        if group.decoding:  # a family may cut its pieces otherwise
            pieces = 0 if group.decoding.finished else max(pieces - group.decoding.pieces_made, 1)
        tokens = self.vae_cost.tokens(request.height * request.width, frames)
        return pieces, max(tokens, self.audio_cost.tokens(self._audio_length(group.job)))

    def decode_part(self, group: Group, samples: int) -> bool:
        decoding = self._decoding(group)
        for _ in range(samples):
            if decoding.finished:
                break
            decoding.advance()
        return not decoding.finished

    def decode(self, group: Group) -> dict[str, Tensor]:
        decoding = self._decoding(group)
        while not decoding.finished:
            decoding.advance()
        decoding.require_finite()
        return outputs.gather(group, parameters.pixel_shape(self.capabilities, group.job.request))

    def release(self, group: Group) -> None:
        group.decoding = None  # with the VAE's caches, if a clip was half decoded

    def move(self, device: torch.device) -> None:
        self.rank.move(device)

    def read_adapter(self, weights: Mapping[str, Tensor], config: pb.LoraConfig) -> Any:
        return self.rank.store.read_adapter(weights, config)

    def read_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.rank.store.read_weights(weights)

    def update_weights(self, weights: Mapping[str, Tensor | None]) -> None:
        self.rank.update(weights)

    def digests(self, names: Sequence[str], adapter: Any) -> pb.Digests:
        return adapter.digests() if adapter else pb.Digests(tensors=self.rank.store.digests(names))

    def _velocities(self, samples: int, rows: Sequence[Inputs]) -> list[Tensor]:
        try:
            return self.rank.velocities(rows)
        except torch.OutOfMemoryError:
            if samples > 1 or len(rows) == 1:
                raise  # the runner halves the tick
        # One sample's branches do not fit together. Out here, the failed call's tensors have been freed.
        return [self.rank.velocities([row])[0] for row in rows]

    def _pieces(self, latents: Tensor, height: int, width: int) -> Pieces:
        """One sample's images. A batch would change the bits."""
        vae = self.model.parts.get("vae", SimpleNamespace())
        tiled = bool(self._tile_above and height * width > self._tile_above)
        vae.use_tiling = tiled
        for piece in self.model.decode_frames(latents, height, width):
            yield piece
            vae.use_tiling = tiled  # which another request may have changed meanwhile

    def _finished(self, job: Job) -> Group:
        """A group with no step to take, whose outputs are the job's latents."""
        request = job.request
        has_audio = request.HasField("audio_latents")
        parts = self._parts(job) if has_audio else sde.Parts({"": self._shape(request)})
        unused = Noise(0, request, self.model, parts)
        return Group(
            job=job,
            placement=self.placement,
            plan=Plan(
                request, Schedule([], torch.empty(0)), range(0), {}, {"pixels", AUDIO} if has_audio else {"pixels"}, 1.0
            ),
            parts=parts,
            outputs=[Output(unused, final=latents) for latents in self._given_latents(request, parts)],
            pending=deque(),
            call_tokens=self.call_tokens(job),
        )

    def _given_latents(self, request: pb.Request, parts: sde.Parts) -> Tensor:
        given = {
            part: to_torch(tensors.decode(getattr(request, sde.part_name("latents", part)))) for part in parts.shapes
        }
        return self.placement.upload(parts.join(given))

    def _plan(self, job: Job, window_start: int) -> Plan:
        request = job.request
        schedule = self.schedules.of(request, self._image_tokens(request))
        noise_scale = self.model.noise_scale(request.height, request.width)
        return Plan.resolve(job, schedule, window_start, noise_scale, bool(self._audio_length(job)))

    def _make_preview(self, group: Group, shown: range, child: Node) -> None:
        assert child.estimate is not None
        request = group.job.request
        latents = group.parts.split(child.estimate)[""]
        if self.model.decodes_whole_clips:
            latents = latents[:, :_PREVIEWED_LATENT_FRAMES]
        pieces = self._pieces(latents, request.height, request.width)
        frames = itertools.chain.from_iterable(pieces)
        image = to_pixels(next(itertools.islice(frames, self._preview_frame(group.job), None)))
        for index in shown:
            group.outputs[index].preview = image

    def _preview_frame(self, job: Job) -> int:
        """The first, unless that is the input image: then the last of the VAE's next piece."""
        has_image = any(name.startswith(parameters.IMAGE) for name in job.conditioning)
        return self.capabilities.frames.stride if has_image and self.capabilities.input_images.animates else 0

    def _previewed(self, job: Job) -> int:
        """The frames that are decoded for a preview."""
        if self.model.decodes_whole_clips:
            return 1 + (_PREVIEWED_LATENT_FRAMES - 1) * self.capabilities.frames.stride
        return self._preview_frame(job) + 1

    def _audio_length(self, job: Job) -> int:
        """Of the audio latents that become a waveform; 0 if none is made."""
        wanted = parameters.wants_audio(self.capabilities, job.request, job.method)
        return parameters.audio_shape(self.capabilities, job.request)[1] if wanted else 0

    def _begin_decoding(self, request: pb.Request, name: str, latents: Tensor) -> Pieces:
        if name == AUDIO:
            return self.model.decode_audio(latents)
        return self._pieces(latents, request.height, request.width)

    def _decoding(self, group: Group) -> Decoding:
        if group.decoding is None:
            request = group.job.request
            begin = partial(self._begin_decoding, request)
            group.decoding = Decoding(outputs.to_decode(group), parameters.frames(self.capabilities, request), begin)
        return group.decoding

    def _decoded_size(self, job: Job) -> tuple[int, int]:
        """The pixels of a frame and the frames that the VAE decodes for one sample."""
        request = job.request
        pixels = request.height * request.width
        if job.method == "decode" or parameters.wanted(request, job.method) & {"pixels", "trajectory_decoded"}:
            return pixels, parameters.frames(self.capabilities, request)
        return (pixels if request.preview_every else 0), self._previewed(job)

    def _parts(self, job: Job) -> sde.Parts:
        others = {name: self.model.part_shape(name, job.request) for name in self.model.state_parts}
        return sde.Parts({"": self._shape(job.request), **others}, parameters.given_frames(job.conditioning))

    def _shape(self, request: pb.Request) -> tuple[int, ...]:
        return parameters.latent_shape(self.capabilities, request)

    def _image_tokens(self, request: pb.Request) -> int:
        if self.capabilities.channels_first:
            return request.height * request.width // self.capabilities.size_multiple**2
        return self._shape(request)[0] // parameters.latent_frames(self.capabilities, request)

    def _prompt_tokens(self, job: Job) -> int:
        """Of all branches: the rows of each tensor that is a sequence."""
        held = [tensor for branch in parameters.branches(job.conditioning) for tensor in branch.values()]
        return sum(tensor.shape[1] for tensor in held if tensor.ndim == 3 and tensor.is_floating_point())

    def _catch_up_draws(self, group: Group) -> int:
        return max(_CATCH_UP_NUMBERS // max(math.prod(group.parts.shape), _LEAST_DRAW), 1)
