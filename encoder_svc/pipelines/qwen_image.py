"""Qwen-Image's encoder half: the language model of Qwen2.5-VL, without its vision tower or its head."""

import re

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLTextModel

from flowtick.checkpoint import Checkpoint
from flowtick.device import Placement
from flowtick.errors import invalid
from flowtick.parameters import given
from flowtick.pipeline import EncoderHalf, Job

# The model was trained with this template, and on what follows its first 34 tokens.
TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
PREFIX_TOKENS = 34
_UNUSED = ("visual.", "lm_head.")


class Pipeline(EncoderHalf[tuple[int, ...]]):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        super().__init__(checkpoint, placement)
        placement.require_room(checkpoint.parameters("text_encoder", without=_UNUSED))
        self.tokenizer = AutoTokenizer.from_pretrained(checkpoint.path / "tokenizer", trust_remote_code=False)
        config = AutoConfig.from_pretrained(checkpoint.path / "text_encoder", trust_remote_code=False).get_text_config()
        with init_empty_weights(include_buffers=False):
            self.model = Qwen2_5_VLTextModel(config).eval()
        weights = {}
        for path in checkpoint.weight_files("text_encoder"):
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    if not any(part in name for part in _UNUSED):
                        # transformers has moved these tensors between releases.
                        own = re.sub(r"^(model\.|language_model\.)+", "", name)
                        weights[own] = file.get_tensor(name).to(placement.device, placement.dtype, copy=True)
        self.model.load_state_dict(weights, assign=True)
        self.model.to(placement.device)
        self.encode((0,) * (PREFIX_TOKENS + 1))

    def prompts(self, job: Job, warnings: list[str]) -> dict[str, tuple[int, ...]]:
        request, prompts = job.request, {}
        for name in given(request):
            prefix = "negative_" if name.startswith("negative_") else ""
            if name == f"{prefix}prompt":
                ids = self.tokenizer.encode(TEMPLATE.format(getattr(request, name)), verbose=False)
            elif name.endswith("_ids"):
                ids = self._unmasked(name, getattr(request, name), getattr(request, f"{prefix}prompt_mask"))
            else:
                continue
            if prefix and job.method != "encode" and request.true_cfg_scale <= 1:
                continue
            if (length := len(ids) - PREFIX_TOKENS) > (kept := request.max_sequence_length):
                warnings.append(f"{name} was cut from {length} tokens to max_sequence_length={kept}")
            # The model is causal: what is cut cannot change what is kept.
            prompts[prefix] = tuple(ids[: PREFIX_TOKENS + kept])
        return prompts

    def _unmasked(self, name: str, ids: list[int], mask: list[int]) -> list[int]:
        ids = [token for token, keep in zip(ids, mask, strict=True) if keep] if mask else list(ids)
        vocabulary = self.model.config.vocab_size
        if outside := [token for token in ids if not 0 <= token < vocabulary]:
            remedy = "use this model's tokenizer, and mask any padding"
            raise invalid(name, f"{outside[0]} is outside the vocabulary of 0 to {vocabulary - 1}; {remedy}")
        if len(ids) <= PREFIX_TOKENS:
            remedy = "apply Qwen-Image's chat template before tokenising, or send text"
            raise invalid(name, f"{len(ids)} unmasked tokens leave none after the template's {PREFIX_TOKENS}; {remedy}")
        return ids

    def encode(self, prompt: tuple[int, ...]) -> dict[str, torch.Tensor]:
        ids = torch.tensor([prompt], device=self.placement.device)
        return {"prompt_embeds": self.model(input_ids=ids, use_cache=False).last_hidden_state[:, PREFIX_TOKENS:]}
