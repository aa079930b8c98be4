"""The shared sampler, after a prepare phase that prefills each branch and generates text."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from denoise_svc.pipelines.sensenova_u1 import hand_off
from denoise_svc.sampler import Sampler
from denoise_svc.text import Writer, choose_tokens
from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint
from flowtick.device.placement import Placement, avoid_attention_plans
from flowtick.errors import invalid
from flowtick.models.sensenova import source
from flowtick.models.sensenova.family import SenseNova
from flowtick.models.sensenova.guidance import Guidance
from flowtick.models.sensenova.prefix import Prefix
from flowtick.models.sensenova.transformer import SenseNovaTransformer
from flowtick.nn import kv_cache
from flowtick.nn.adapters import Applied, Lora, applied, lora_of
from flowtick.options import DenoiserOptions
from flowtick.pipeline import Job, State
from flowtick.protocol import parameters
from flowtick.protocol.adapter_keys import FIRST
from flowtick.protocol.parameters import CACHE, makes_images

_THINK_TOKENS = 1024
_TEXT_TOKENS = 512
# A bound on working memory: the tick's budget does not count prefills.
_PASS_TOKENS = 8192


@dataclass(eq=False)
class Context:
    lora: Lora
    # By the name of each guidance branch, the full prompt's first.
    prefixes: dict[str, Prefix]
    writer: Writer | None = None
    # The tokens between the full prompt and the image, once they are all known.
    thought: list[int] = field(default_factory=list)

    @property
    def full(self) -> Prefix:
        return self.prefixes[source.FULL]


@dataclass(eq=False, kw_only=True)
class Reading(State):
    """A request that ends with its prepare phase. The others are the sampler's groups, and have a context too."""

    context: Context


class Pipeline(Sampler):
    model: SenseNova

    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        options: DenoiserOptions,
        family: type[SenseNova] = SenseNova,
    ) -> None:
        avoid_attention_plans()
        options = dataclasses.replace(options, exact=options.exact or placement.deterministic)
        super().__init__(checkpoint, placement, options, family)
        self.tokenizer = self.model.parts["tokenizer"]
        self.turn_end, self.think_end = self.tokenizer.convert_tokens_to_ids([source.TURN_END, source.THINK_END])
        self._after_thought = self.tokenizer.encode("\n\n" + source.IMAGE_START, add_special_tokens=False)
        self._decoder = SenseNovaTransformer(self.rank.bound.ops, self.rank.bound.layers, [])

    def warm_up(self) -> None:
        """Nothing is planned."""

    def memory(self, job: Job) -> int:
        request = job.request
        if request.think and "text" in request.modalities:
            raise invalid("think", 'SenseNova thinks only before an image; leave out think or modalities=["text"]')
        if "text" not in request.modalities:
            self.model.own_sigmas(request)  # each of these checks its parameters
            Guidance(parameters.settings(request), editing=_input_images(job) > 0)
        if job.cache:
            hand_off.check(job.cache, request, self.model.config["llm_config"], self.placement.dtype)
            return super().memory(job) + job.cache.tensor.nbytes
        made = _prompts(job)
        used = int(made[source.FULL][1][-1, 0]) + 1 if made else 0
        if (left := self.model.context - used) < _max_tokens(request):
            raise invalid("max_tokens", f"the prompt leaves room for {left} tokens; set at most that, or shorten it")
        room = self._room(request) * self.rank.cached_bytes
        if makes_images(request):  # for which the sampler counts the prompts' caches
            return super().memory(job) + room
        cached = room + sum(len(embeds) for embeds, _ in made.values()) * self.rank.cached_bytes
        return cached * (2 if request.return_kv else 1) + sum(embeds.nbytes for embeds, _ in made.values())

    def working_memory(self, job: Job) -> int:
        return super().working_memory(job) if makes_images(job.request) else 0

    def bytes_per_token(self) -> int:
        """The pixel head of U1.5 unfolds each token's pixels into the patches of a convolution."""
        return super().bytes_per_token() * 4 // 3 + 64 * self.capabilities.latent_channels

    def call_tokens(self, job: Job) -> int:
        """The prompts are in their caches, and cost a step nothing."""
        request = job.request
        branches = source.branches(request.true_cfg_scale, request.img_cfg_scale, _input_images(job))
        return len(branches) * request.height * request.width // self.model.side**2

    def prompts(self, job: Job) -> dict[str, Tensor]:
        return {source.INPUT_IMAGES: torch.tensor([[_input_images(job)]])}

    def start(self, job: Job) -> Any:
        request = job.request
        context = self._context(job)
        state: Any = Reading(job=job, context=context)
        if makes_images(request):
            state = super().start(job)
            state.context = context
            state.caches = {(FIRST, branch): {"prefix": prefix} for branch, prefix in context.prefixes.items()}
            if request.true_cfg_scale < 1 and not _input_images(job):
                state.warnings.append("true_cfg_scale below 1 guides only an edit, and had no effect")
        if not job.cache and (request.think or "text" in request.modalities):
            context.writer = self._writer(request)
            context.writer.begin(state)
            self._close_thought(state)
        return state

    def prepare_steps_remaining(self, state: Any) -> int:
        sampling = 0 if isinstance(state, Reading) else super().prepare_steps_remaining(state)
        return _reading_steps(state) + sampling

    def prepare_step(self, states: Sequence[Any]) -> None:
        reading = [state for state in states if _reading_steps(state)]
        super().prepare_step([state for state in states if state not in reading])
        hidden = self._read([state.context for state in reading])
        # No branch has more parts than the full prompt, so all are in the cache by the time that it is.
        writing = [state for state in reading if _words(state.context) and len(state.context.full.waiting) == 1]
        logits = self._logits([hidden[state.context.full] for state in writing])
        choices = choose_tokens([state.context.writer for state in writing], logits)
        # Nothing can fail from here on.
        for prefix in hidden:
            prefix.advance()
        for state, choice in zip(writing, choices, strict=True):
            writer = state.context.writer
            writer.write(choice, state)
            if not (writer.finished or state.error):
                state.context.full.queue_token(writer.tokens[-1])
            self._close_thought(state)

    def denoise_step(self, batch: Sequence[tuple[Any, int]]) -> list[Tensor]:
        """A thought that has just ended is read first, so that its image starts in the same tick."""
        for prefix in self._read([state.context for state, _ in batch]):
            prefix.advance()
        return super().denoise_step(batch)

    def decode_demand(self, state: Any) -> tuple[int, int]:
        return (0, 0) if isinstance(state, Reading) else super().decode_demand(state)

    def decode_part(self, state: Any, samples: int) -> bool:
        return not isinstance(state, Reading) and super().decode_part(state, samples)

    def decode(self, state: Any) -> dict[str, Tensor]:
        job, context = state.job, state.context
        if isinstance(state, Reading):
            if not job.request.return_kv:
                return {}
            cache = hand_off.export(context.prefixes, _input_images(job), context.thought)
            state.kv_metadata = cache.metadata
            return {CACHE: cache.tensor}
        made = super().decode(state)
        if job.method == "rollout":
            for name, numbers in ((source.INPUT_IMAGES, [_input_images(job)]), (source.THOUGHT, context.thought)):
                if numbers:
                    made[name] = torch.tensor([numbers] * len(job.request.seeds))
        return made

    def release(self, state: Any) -> None:
        state.context.prefixes = {}
        if not isinstance(state, Reading):
            state.caches = {}
            super().release(state)

    def _context(self, job: Job) -> Context:
        request = job.request
        lora = lora_of(job.adapters, parameters.lora_scales(request))
        if job.cache:
            prefixes = hand_off.prefixes(job.cache, request, self.placement)
            return Context(lora, prefixes, thought=list(job.cache.metadata.thought_token_ids))
        prefixes = {}
        for branch, (embeds, positions) in _prompts(job).items():
            capacity = len(embeds) + (self._room(request) if branch == source.FULL else 0)
            prefixes[branch] = Prefix.of_prompt(self.placement.upload(embeds), positions, capacity)
        return Context(lora, prefixes)

    def _room(self, request: pb.Request) -> int:
        """The tokens that may follow the full prompt in its cache."""
        return _max_tokens(request) + len(self._after_thought) * request.think

    def _writer(self, request: pb.Request) -> Writer:
        generator = torch.Generator().manual_seed(request.seeds[0])
        if request.think and request.temperature:
            # A thought's draws follow output 0's latents, in a generator that is read for nothing else.
            torch.randn((3, request.height, request.width), generator=generator)
        return Writer(
            tokenizer=self.tokenizer,
            max_tokens=_max_tokens(request),
            temperature=request.temperature,
            generator=generator,
            endings={self.turn_end: "stop"} | ({self.think_end: "think_end"} if request.think else {}),
            skip_special_tokens=not request.think,
            logprobs=request.text_logprobs,
        )

    def _close_thought(self, state: Any) -> None:
        context = state.context
        if context.writer.finished and state.job.request.think:
            context.thought = [*context.writer.tokens, *self._after_thought]
            context.full.queue_thought(context.thought)

    def _read(self, contexts: Sequence[Context]) -> dict[Prefix, tuple[Tensor, Applied]]:
        """Feed each branch its next part. Returns the hidden state of that part's last token, with its adapters."""
        by_lora: dict[Lora, list[Prefix]] = {}
        for context in contexts:
            for prefix in context.prefixes.values():
                if prefix.waiting:
                    by_lora.setdefault(context.lora, []).append(prefix)
        fed: list[tuple[Prefix, Applied]] = []
        for own, alike in by_lora.items():
            lora = applied(own)
            fed += [(prefix, lora) for prefix in alike]
        found = {}
        for run in kv_cache.passes([prefix.waiting[0].span.length for prefix, _ in fed], _PASS_TOKENS):
            with self._decoder.ops.kernels.settings():
                hidden = self._decoder.decode([(prefix.waiting[0], lora) for prefix, lora in fed[run]])
            for (prefix, lora), tokens in zip(fed[run], hidden, strict=True):
                found[prefix] = tokens[-1].clone(), lora
        return found

    def _logits(self, rows: Sequence[tuple[Tensor, Applied]]) -> list[Tensor]:
        with self._decoder.ops.kernels.settings():
            return self._decoder.logits([hidden for hidden, _ in rows], [lora for _, lora in rows])


def _prompts(job: Job) -> dict[str, tuple[Tensor, Tensor]]:
    """The embeddings and positions of each branch that the encoder made."""
    made = job.conditioning
    return {
        branch: (made[f"{branch}prompt_embeds"][0], made[f"{branch}prompt_positions"][0])
        for branch in source.BRANCHES
        if f"{branch}prompt_embeds" in made
    }


def _input_images(job: Job) -> int:
    return job.cache.metadata.images if job.cache else len(job.request.image)


def _max_tokens(request: pb.Request) -> int:
    """The most tokens that the request generates."""
    if not (request.think or "text" in request.modalities):
        return 0
    if request.HasField("max_tokens"):
        return request.max_tokens
    return _THINK_TOKENS if request.think else _TEXT_TOKENS


def _words(context: Context) -> int:
    return context.writer.remaining if context.writer else 0


def _reading_steps(state: Any) -> int:
    context = state.context
    parts = len(context.full.waiting)
    if words := _words(context):
        return parts + words - 1  # a prefill's last part also gives the first token
    if "text" in state.job.request.modalities:
        return 0
    # The first denoise step reads a thought that has ended.
    return parts - 1 if parts and context.thought and not isinstance(state, Reading) else parts
