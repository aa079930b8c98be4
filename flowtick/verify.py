"""What `flowtick verify` checks. One copy of the model is loaded at a time, so one that fills a GPU can be checked."""

import contextlib
import gc
import importlib.metadata
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

import flowtick
from flowtick import training
from flowtick.checkpoint import Checkpoint, parts
from flowtick.device.placement import Placement
from flowtick.errors import invalid
from flowtick.models import FlowModel, registry
from flowtick.nn import gradients, kernels, quantized
from flowtick.options import ModelOptions

_PROMPTS = ("a red circle on the left", "a large blue square at the top of a dark picture", "a triangle")
_ADAPTER = "verify"
_RANK = 16
_ROUNDS = 3
_WORST_LAYERS = 5


class Check(NamedTuple):
    name: str
    found: str
    limit: str
    # None for a figure that has no limit.
    passed: bool | None


class _Stock(NamedTuple):
    """What the stock pipeline made."""

    latents: torch.Tensor
    velocity: torch.Tensor
    pixels: np.ndarray
    seconds: float
    # Under --quantization: how far each layer's output in int8 is from that in floats, on the inputs that it had.
    layer_errors: dict[str, float]


class Verification:
    def __init__(self, flags: dict[str, Any], sampling: dict[str, Any]) -> None:
        """`flags` are those of `flowtick serve`; `sampling` may set the size and the steps."""
        if not importlib.util.find_spec("peft"):
            raise invalid("model", "checking it needs peft; install flowtick with its `train` extra")
        self._flags = flags
        options = ModelOptions.pick(flags)
        self._checkpoint = Checkpoint.of(options)
        family = registry.for_checkpoint(self._checkpoint, options.pipeline)
        if family is None or not issubclass(family, FlowModel):
            raise invalid("model", "is of no family that makes rollouts; give its FlowModel as --pipeline")
        self._placement = Placement.choose(options)
        self._model = family(self._checkpoint)
        self._request = _request(self._model.describe()) | sampling
        # Elsewhere, the kernels' rounding differs from stock's by more.
        self._tight = not self._placement.cuda and self._placement.dtype == torch.float32
        self._quantization = flags.get("quantization")

    def heading(self) -> str:
        placement = self._placement
        request = self._request
        device = f"CPU, {torch.get_num_threads()} threads"
        if placement.cuda:
            device = torch.cuda.get_device_name(placement.device)
        model = f"{self._checkpoint.name} ({self._model.pipeline})"
        work = f"{request['width']}×{request['height']}, {request['num_inference_steps']} steps"
        libraries = ("torch", "diffusers", "transformers", "peft")
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in libraries)
        versions = f"flowtick {flowtick.__version__}, {versions}"
        dtype = f"{placement.dtype_name} with {self._quantization}" if self._quantization else placement.dtype_name
        return f"{model}, {dtype}, {device}, {work}\n{versions}"

    def run(self) -> Iterator[Check]:
        stock = self._run_stock()
        lora = self._random_lora()
        with self._serving(lora) as client:
            yield from self._parity(client, stock)
            seconds = _timed(lambda: client.generate(_PROMPTS[0], seed=0, cache_salt=str(time.time()), **self._request))
            yield Check("Speed of one image", f"{stock.seconds / seconds:.2f}× stock ({seconds:.3g} s)", "", None)
            rollout = self._rollout(client, 0)
            yield self._invariance(client)
        yield _at_most("Drift", self._drift(self._policy(lora), rollout), 0)

    def _run_stock(self) -> _Stock:
        checkpoint = self._checkpoint
        seen = []
        for library in (diffusers, transformers):
            library.logging.disable_progress_bar()  # it would break up the table
        absent = {name: None for name, entry in checkpoint.config("model_index.json").items() if entry == [None, None]}
        parts.class_of(checkpoint, "transformer")
        variant = checkpoint.variant or checkpoint.choice("transformer").variant
        pipeline = diffusers.DiffusionPipeline.from_pretrained(
            checkpoint.path, dtype=self._placement.dtype, variant=variant, use_safetensors=True, **absent
        ).to(self._placement.device)
        pipeline.set_progress_bar_config(disable=True)
        if hasattr(pipeline, "processor"):
            pipeline.text_encoder.register_forward_pre_hook(_mark_image_tokens, with_kwargs=True)
        step = pipeline.scheduler.step

        def watched(velocity: torch.Tensor, timestep: Any, latents: torch.Tensor, **options: Any) -> Any:
            seen.append((latents.float().cpu(), velocity.float().cpu()))
            return step(velocity, timestep, latents, **options)

        request = dict(self._request)
        if isinstance(pipeline, diffusers.FluxKontextPipeline):  # which would scale the size to an area of 1024²
            request["max_area"] = request["height"] * request["width"]

        def generate() -> Any:
            return pipeline(prompt=_PROMPTS[0], generator=torch.Generator().manual_seed(0), **request).images[0]

        pipeline.scheduler.step = watched
        with _comparing_layers(pipeline.transformer, self._placement, self._quantization) as layer_errors:
            pixels = np.asarray(generate())
        del pipeline.scheduler.step
        return _Stock(*seen[0], pixels, _timed(generate), layer_errors)

    def _parity(self, client: flowtick.Client, stock: _Stock) -> Iterator[Check]:
        same = {"prompt": _PROMPTS[0], "latents": stock.latents, **self._request}
        first = client.rollout(**same, sde_steps=[0], stop_step=1, outputs=["all_velocities"]).torch()
        error = float((first["all_velocities"][:, 0] - stock.velocity).norm() / stock.velocity.norm())
        limit = 0.25 if self._quantization else 1e-4 if self._tight else 0.1
        yield _at_most("First velocity against stock's, relative", error, limit)
        gaps = np.abs(client.generate(**same).pixels[0].astype(int) - stock.pixels)
        if self._quantization:  # whose images differ in their details, and are for the user to judge
            yield Check("Image against stock's, mean grey levels", f"{gaps.mean():.2g}", "", None)
            errors = stock.layer_errors
            yield Check("A layer's error in int8, median", f"{statistics.median(errors.values()):.2g}", "", None)
            for name in sorted(errors, key=errors.__getitem__, reverse=True)[:_WORST_LAYERS]:
                yield Check(f"Error of {name}", f"{errors[name]:.2g}", "", None)
        elif self._tight:
            yield _at_most("Image against stock's, most grey levels", gaps.max(), 1)
        else:  # stock also rounds its latents and timesteps at every step
            yield _at_most("Image against stock's, mean grey levels", gaps.mean(), 20)

    def _rollout(self, client: flowtick.Client, number: int) -> flowtick.Result:
        return client.rollout(**self._exploring(number))

    def _exploring(self, number: int) -> dict[str, Any]:
        window = {"sde_window_size": 2, "num_outputs_per_prompt": 2}
        return {"prompt": _PROMPTS[number], "seed": number, "adapter": _ADAPTER, **window, **self._request}

    def _invariance(self, client: flowtick.Client) -> Check:
        alone = self._rollout(client, 0)
        crowd = dict(client.rollout_many([self._exploring(number) for number in (2, 1, 0)]))
        if isinstance(crowded := crowd[2], flowtick.Error):
            raise crowded
        differing = [name for name, array in alone.tensors.items() if not np.array_equal(array, crowded.tensors[name])]
        found = f"{', '.join(differing)} differ" if differing else "same bits"
        return Check("Alone and in a crowd", found, "same bits", not differing)

    @contextlib.contextmanager
    def _serving(self, lora: dict[str, torch.Tensor]) -> Iterator[flowtick.Client]:
        gc.collect()
        torch.cuda.empty_cache()
        with flowtick.serve(**self._flags) as stack, flowtick.Client(stack.address) as client:
            client.load_adapter(_ADAPTER, lora, alpha=_RANK)
            yield client

    def _random_lora(self) -> dict[str, torch.Tensor]:
        """On the attention's projections, in fp32 as peft keeps one."""
        with torch.device("meta"):
            transformer = parts.class_of(self._checkpoint, "transformer").from_config(self._model.config)
        generator = torch.Generator().manual_seed(0)
        lora = {}
        for name, layer in transformer.named_modules():
            if isinstance(layer, torch.nn.Linear) and name.endswith(("to_q", "to_k", "to_v")):
                down = torch.randn(_RANK, layer.in_features, generator=generator) / layer.in_features**0.5
                lora[f"base_model.model.{name}.lora_A.weight"] = down
                lora[f"base_model.model.{name}.lora_B.weight"] = (
                    torch.randn(layer.out_features, _RANK, generator=generator) / 100
                )
        return lora

    def _policy(self, lora: dict[str, torch.Tensor]) -> Any:
        import peft

        config = peft.LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=["to_q", "to_k", "to_v"])
        policy = peft.get_peft_model(parts.load(self._checkpoint, "transformer", self._placement), config)
        peft.set_peft_model_state_dict(policy, lora)
        if policy._supports_gradient_checkpointing:
            policy.enable_gradient_checkpointing()
        return policy

    def _drift(self, policy: Any, rollout: flowtick.Result) -> float:
        """With gradients on, as in training: they can change which kernel runs."""
        rows = training.collate(rollout).to(self._placement.device).split(1)
        with torch.enable_grad():
            gaps = [training.log_prob(policy, row).detach() - row.log_probs for row in rows]
        return float(torch.cat(gaps).expm1().abs().max())


def _request(described: Any) -> dict[str, Any]:
    """Guided, if the model can be, and no larger than a trainer's."""
    side = min(described.defaults.height or 512, 512)
    request: dict[str, Any] = {"height": side, "width": side, "num_inference_steps": 10}
    # Where the authors' defaults are not diffusers'.
    if described.defaults.HasField("guidance_scale"):
        request["guidance_scale"] = described.defaults.guidance_scale
    if described.defaults.HasField("max_sequence_length") and "image" not in described.parameters:
        request["max_sequence_length"] = described.defaults.max_sequence_length
    if described.HasField("guidance") and not described.guidance.implies_negative:
        request |= {described.guidance.scale: 4.0, "negative_prompt": " "}
    if "image" in described.parameters:
        request["image"] = Image.radial_gradient("L").convert("RGB")
    return request


@contextlib.contextmanager
def _comparing_layers(model: Any, placement: Placement, quantization: str | None) -> Iterator[dict[str, float]]:
    """Each int8 layer's largest relative error, over the calls that the float model makes meanwhile."""
    errors: dict[str, float] = {}
    layers = quantized.int8_layers(model) if quantization else []
    names = {layer: name for name, layer in model.named_modules()}

    def compare(layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        chosen = kernels.choose(placement.device, placement.dtype, quantization=quantization)
        x = inputs[0].reshape(-1, layer.in_features)
        gap = gradients.int8_linear(chosen, x, layer.weight, layer.bias).float() - output.reshape(len(x), -1)
        errors[names[layer]] = max(errors.get(names[layer], 0), float(gap.norm() / output.float().norm()))

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(compare))
        yield errors


def _mark_image_tokens(model: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """diffusers' Qwen-Image-Edit pipelines leave these out, and so misplace an input image's tokens."""
    is_image = keywords["input_ids"] == model.config.image_token_id
    return arguments, {"mm_token_type_ids": is_image.int(), **keywords}


def _timed(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(_ROUNDS):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def _at_most(name: str, found: float, limit: float) -> Check:
    return Check(name, f"{found:.2g}", f"{limit:g}", bool(found <= limit))
