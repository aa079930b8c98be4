"""FLUX.2-dev. It has klein's transformer, VAE and edits, with Mistral as its text encoder and guidance distilled in."""

from typing import Any

import torch
from torch import Tensor

from flowtick import v1 as pb
from flowtick.checkpoint import unmapping
from flowtick.device.placement import Placement
from flowtick.errors import invalid, quote
from flowtick.models.flux2_klein import Flux2Klein
from flowtick.models.inputs import Inputs
from flowtick.models.prompt import Prompt

_SYSTEM = (
    "You are an AI that reasons about image descriptions. You give structured responses focusing on object "
    "relationships, object\nattribution and actions without speculation."
)
_UNUSED = ("vision_tower.", "multi_modal_projector.", "lm_head.")


class Flux2(Flux2Klein):
    pipeline = "Flux2Pipeline"
    text_layers = (10, 20, 30)

    def describe(self) -> pb.Capabilities:
        served = super().describe()
        served.ClearField("guidance")
        served.remedies["true_cfg_scale"] = "its guidance is distilled into the model, so give guidance_scale"
        return served

    def count_parameters(self, name: str) -> int:
        if name != "text_encoder":
            return super().count_parameters(name)
        layers = self.checkpoint.part_config(name)["text_config"]["num_hidden_layers"]
        unread = (f".layers.{index}." for index in range(self.text_layers[-1], layers))
        return self.checkpoint.parameters(name, without=(*_UNUSED, *unread))

    def load_part(self, name: str, placement: Placement) -> Any:
        if name == "tokenizer":
            return self._tokenizer()
        if name != "text_encoder":
            return super().load_part(name, placement)
        # A quarter of it is never read, and stays off the device.
        model = super().load_part(name, placement.staging()).model.language_model
        del model.layers[self.text_layers[-1] :]
        model.norm = torch.nn.Identity()
        model.to(placement.device)
        if not placement.is_staging:
            unmapping.copy_weights(model)
        return model

    def _tokenizer(self) -> Any:
        """The checkpoint lists a processor, of which a prompt needs only this."""
        from transformers import AutoTokenizer

        where = self.checkpoint.path / "tokenizer"
        try:
            tokenizer = AutoTokenizer.from_pretrained(where, trust_remote_code=False)
        except (OSError, ValueError, TypeError) as error:
            raise invalid("model", f"{where} cannot be loaded ({quote(error)}); download the model again") from None
        if not tokenizer.chat_template:
            raise invalid("model", f"{where} lacks its chat_template.jinja; download the model again")
        return tokenizer

    def token_ids(self, prompt: Prompt) -> list[int]:
        tokenizer, encoder = self.parts["tokenizer"], self.parts["text_encoder"]
        if prompt.text is None:
            return prompt.tokens(tokenizer, encoder, prompt.max_length, "tokenizer")
        texts = {"system": _SYSTEM, "user": prompt.text.replace("[IMG]", "")}
        turns = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in texts.items()]
        chat = tokenizer.apply_chat_template(turns, tokenize=False)
        return prompt.tokens(tokenizer, encoder, prompt.max_length, "tokenizer", chat, add_special_tokens=False)

    @classmethod
    def arguments(cls, inputs: Inputs) -> dict[str, Tensor | None]:
        return super().arguments(inputs) | {"guidance": inputs.guidance_scale}
