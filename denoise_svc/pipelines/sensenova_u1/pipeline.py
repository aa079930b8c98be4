"""Prefill, write, and draw on the prefix's KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from denoise_svc.pipelines.sensenova_u1 import admission, pixels
from denoise_svc.pipelines.sensenova_u1.canvas import Canvas, canvas_bytes
from denoise_svc.pipelines.sensenova_u1.prefix import Prefix
from denoise_svc.pipelines.sensenova_u1.sampling import Sampler, noise_scale
from denoise_svc.pipelines.sensenova_u1.transformer import Decoder, Part, linear
from denoise_svc.text import NOT_FINITE, Writer, choose_tokens
from flowtick import sensenova
from flowtick.checkpoint import Checkpoint
from flowtick.device import Placement, avoid_attention_plans
from flowtick.errors import invalid
from flowtick.options import DenoiserOptions
from flowtick.pipeline import DenoiserHalf, Job, State


@dataclass(eq=False, kw_only=True)
class SenseNovaState(State):
    # One for each guidance branch, the full prompt's first.
    prefixes: list[Prefix]
    writer: Writer | None = None
    canvas: Canvas | None = None


class Pipeline(DenoiserHalf[SenseNovaState]):
    def __init__(self, checkpoint: Checkpoint, placement: Placement, options: DenoiserOptions) -> None:
        super().__init__(checkpoint, placement, options)
        avoid_attention_plans()
        placement.require_room(checkpoint.parameters(without=("vision_model.",)))
        source = sensenova.Source(checkpoint, placement)
        self.config, self.side, self.tokenizer = source.config, source.token_side, source.tokenizer()
        self.context = source.context
        self.capabilities = admission.capabilities(self.side)
        self.turn_end, self.think_end = self.tokenizer.convert_tokens_to_ids([sensenova.TURN_END, sensenova.THINK_END])
        self.after_thought = self.tokenizer.encode("\n\n" + sensenova.IMAGE_START, add_special_tokens=False)

        self.words = torch.nn.Embedding.from_pretrained(source.weight(sensenova.TOKEN_EMBEDDING))
        self.reader, self.drawer = Decoder(source, ""), Decoder(source, "_mot_gen")
        tied = source.language.get("tie_word_embeddings")
        self.word_head = linear(source, sensenova.TOKEN_EMBEDDING if tied else "language_model.lm_head")
        self.patches = sensenova.PatchEmbedding(source, "fm_modules.vision_model_mot_gen")
        self.time_embedding = pixels.ScalarEmbedding(source, "timestep_embedder")
        scaled = self.config.get("add_noise_scale_embedding")
        self.scale_embedding = pixels.ScalarEmbedding(source, "noise_scale_embedder") if scaled else None
        self.pixel_head = (pixels.ConvolutionHead if self.config.get("use_pixel_head") else pixels.TokenHead)(source)

    def memory(self, job: Job) -> int:
        request, prompts = job.request, _prompts(job)
        if request.think and not admission.draws(request):
            raise invalid("think", 'SenseNova thinks only before drawing; leave out think or modalities=["text"]')
        if (left := self.context - int(prompts[0][1][-1, 0]) - 1) < admission.max_tokens(request):
            raise invalid("max_tokens", f"the prompt leaves room for {left} tokens; set at most that, or shorten it")
        prompt_tokens = sum(len(embeds) for embeds, _ in prompts)
        cached = (prompt_tokens + self._room(job)) * self.reader.cached_per_token
        text_bytes = (cached + prompt_tokens * self.words.embedding_dim) * self.placement.dtype.itemsize
        if not admission.draws(request):
            return text_bytes
        Sampler(request)  # refuses bad extra_args before the request queues
        return text_bytes + canvas_bytes(request)

    def _room(self, job: Job) -> int:
        """The tokens that may follow the full prompt in its cache."""
        return admission.max_tokens(job.request) + len(self.after_thought) * job.request.think

    def bytes_per_token(self) -> int:
        return 32 * self.words.embedding_dim * self.placement.dtype.itemsize + 16 * self.capabilities.latent_channels

    def start(self, job: Job) -> SenseNovaState:
        request, (full, *others) = job.request, _prompts(job)
        prefixes = [Prefix(*full, self._room(job), self.placement), *(Prefix(*p, 0, self.placement) for p in others)]
        state = SenseNovaState(job=job, prefixes=prefixes)
        generators = [torch.Generator().manual_seed(seed) for seed in request.seeds]
        if admission.draws(request):
            tokens = request.height * request.width // self.side**2
            state.canvas = Canvas(request, self.side, noise_scale(self.config, tokens)[0], generators, self.placement)
            state.tokens, state.steps = tokens * len(prefixes), len(state.canvas.steps)
            state.sigmas = [1 - time for time in state.canvas.sampler.times]
            if request.true_cfg_scale < 1 and not request.image:
                state.warnings.append("true_cfg_scale below 1 guides only an edit, and had no effect")
        if request.think or state.canvas is None:
            state.writer = Writer(
                tokenizer=self.tokenizer,
                max_tokens=admission.max_tokens(request),
                temperature=request.temperature,
                generator=generators[0],
                endings={self.turn_end: "stop"} | ({self.think_end: "think_end"} if request.think else {}),
                skip_special_tokens=not request.think,
            )
            state.writer.begin(state)
            if state.writer.finished and request.think:
                prefixes[0].waiting.append(closing := self._text(state, self.after_thought))
                prefixes[0].extend(closing)
        return state

    def prepare_steps_remaining(self, state: SenseNovaState) -> int:
        parts, words = len(state.prefixes[0].waiting), state.writer.remaining if state.writer else 0
        if words:
            return parts + words - 1  # a prefill's last part also gives the first token
        return parts if state.canvas else 0

    def prepare_step(self, states: Sequence[SenseNovaState]) -> None:
        # No branch has more parts than the full prompt, so all are in the cache by the time that it is.
        fed = [prefix for state in states for prefix in state.prefixes if prefix.waiting]
        hidden = dict(zip(fed, self.reader([prefix.waiting[0] for prefix in fed]), strict=True))
        writers = {s: s.writer for s in states if s.writer and s.writer.remaining and len(s.prefixes[0].waiting) == 1}
        logits = self._logits([hidden[state.prefixes[0]][-1] for state in writers])
        tokens = dict(zip(writers, choose_tokens(list(writers.values()), logits), strict=True))

        queued: dict[SenseNovaState, Part] = {}
        closing: dict[SenseNovaState, Part] = {}
        for state, token in tokens.items():
            if token == NOT_FINITE:
                continue
            if not (ending := writers[state].ending(token)):
                queued[state] = self._text(state, [token])
            elif state.canvas:
                closing[state] = self._text(state, ([] if ending == "stop" else [token]) + self.after_thought)
        # A second pass, so that a thought that ends can be drawn in this same tick.
        self.reader(list(closing.values()))

        for prefix in fed:
            prefix.waiting.popleft()
        for state, part in (queued | closing).items():
            state.prefixes[0].extend(part)
        for state, part in queued.items():
            state.prefixes[0].waiting.append(part)
        for state, token in tokens.items():
            writers[state].write(token, state)
        for state in states:
            if state.canvas and state.steps and not self.prepare_steps_remaining(state):
                state.samples = len(state.canvas.states)

    def _text(self, state: SenseNovaState, ids: list[int]) -> Part:
        return state.prefixes[0].text(self.words(self.placement.upload(torch.tensor(ids))))

    def _logits(self, rows: list[torch.Tensor]) -> list[torch.Tensor]:
        if self.placement.deterministic or not rows:
            return [self.word_head(row) for row in rows]
        return list(self.word_head(torch.stack(rows)))

    def denoise_step(self, batch: Sequence[tuple[SenseNovaState, int]]) -> list[torch.Tensor]:
        work = [(state, output, parts) for state, count in batch for output, parts in self._parts(state, count)]
        hidden = iter(self.drawer([part for *_, parts in work for part in parts]))
        moved: dict[SenseNovaState, dict[int, list[torch.Tensor]]] = {state: {} for state, _ in batch}
        for state, output, parts in work:
            canvas = _canvas(state)
            predictions = [self.pixel_head(next(hidden), canvas.rows) for _ in parts]
            moved[state][output] = canvas.move(output, canvas.steps[state.step], predictions)
        checks = [torch.stack([new[0].sum() for new in outputs.values()]).sum() for outputs in moved.values()]

        for state, outputs in moved.items():
            for output, new in outputs.items():
                _canvas(state).keep(output, new)
            state.samples -= len(outputs)
            if not state.samples:
                state.step += 1
                state.samples = len(_canvas(state).states) if state.step < state.steps else 0
        return checks

    def _parts(self, state: SenseNovaState, count: int) -> list[tuple[int, list[Part]]]:
        """The next outputs to take this step, each with a part for each of the step's branches."""
        canvas = _canvas(state)
        step, first = canvas.steps[state.step], len(canvas.states) - state.samples
        prefixes = state.prefixes if canvas.sampler.guided[step] else state.prefixes[:1]
        condition = self.time_embedding(canvas.sampler.times[step])
        if self.scale_embedding:
            condition = condition + self.scale_embedding(noise_scale(self.config, len(canvas.places))[1])
        embeds = {output: self.patches(canvas.image(output)) + condition for output in range(first, first + count)}
        return [(output, [prefix.image(x, canvas.places) for prefix in prefixes]) for output, x in embeds.items()]

    def preview(self, state: SenseNovaState) -> torch.Tensor:
        return _canvas(state).pixels(_canvas(state).estimates)

    def decode(self, state: SenseNovaState) -> dict[str, torch.Tensor]:
        return state.canvas.results() if state.canvas else {}

    def release(self, state: SenseNovaState) -> None:
        state.prefixes, state.canvas = [], None


def _prompts(job: Job) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The embeddings and positions of each branch that the encoder made."""
    made, names = job.conditioning, (sensenova.FULL, sensenova.IMAGES_ONLY, sensenova.EMPTY)
    return [(made[f"{name}embeds"], made[f"{name}positions"]) for name in names if f"{name}embeds" in made]


def _canvas(state: SenseNovaState) -> Canvas:
    assert state.canvas is not None, "only a request that draws has samples"
    return state.canvas
