"""One side of a request's prompt, on its way to token IDs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flowtick import v1 as pb
from flowtick.errors import invalid
from flowtick.protocol.parameters import NEGATIVE, given


@dataclass(frozen=True)
class Prompt:
    # The field that it came in, for messages.
    field: str
    # One of these two is None. The IDs are templated, and their padding is gone.
    text: str | None
    ids: list[int] | None
    request: pb.Request
    warnings: list[str]
    # What the family's `read_images` made of the request's.
    images: Sequence[Any] = ()

    @classmethod
    def of(cls, request: pb.Request, prefix: str, warnings: list[str], images: Sequence[Any] = ()) -> "Prompt | None":
        """The prompt, or with the prefix "negative_" its opposite. None if it was not given as text or IDs."""
        present = given(request)
        if f"{prefix}prompt" in present:
            return cls(f"{prefix}prompt", getattr(request, f"{prefix}prompt"), None, request, warnings, images)
        for field in (f"{prefix}prompt_ids", f"{prefix}prompt_token_ids"):
            if field in present:
                ids = list(getattr(request, field))
                if mask := getattr(request, f"{prefix}prompt_mask"):
                    ids = [token for token, keep in zip(ids, mask, strict=True) if keep]
                if not ids:
                    raise invalid(field, "has no unmasked tokens; give one or more, or send text")
                return cls(field, None, ids, request, warnings, images)
        return None

    @property
    def max_length(self) -> int:
        return self.request.max_sequence_length

    def for_t5(self) -> "Prompt":
        """Text goes to every tokenizer, but T5's IDs come in a field of their own."""
        if self.text is not None:
            return self
        field = f"{NEGATIVE}t5_prompt_ids" if self.field.startswith(NEGATIVE) else "t5_prompt_ids"
        return Prompt(field, None, list(getattr(self.request, field)), self.request, self.warnings)

    def checked_ids(self, vocabulary: int) -> list[int]:
        assert self.ids is not None
        if outside := [token for token in self.ids if not 0 <= token < vocabulary]:
            remedy = "use this model's tokenizer, and mask any padding"
            raise invalid(self.field, f"{outside[0]} is outside the vocabulary of 0 to {vocabulary - 1}; {remedy}")
        return self.ids

    def tokens(
        self, tokenizer: Any, encoder: Any, length: int, reader: str, text: str | None = None, **options: Any
    ) -> list[int]:
        """Up to `length` IDs for that text encoder, with a warning if there were more. `text` is the prompt in its
        template, if it has one, and `options` are the tokenizer's.
        """
        text = self.text if text is None else text
        ids = (
            self.checked_ids(encoder.config.vocab_size)
            if text is None
            else tokenizer.encode(text, verbose=False, **options)
        )
        if len(ids) <= length:
            return ids
        self.warnings.append(f"{self.field} was cut from {len(ids)} tokens to the {length} that {reader} reads")
        # The tokenizer's own cut keeps an end token.
        return ids[:length] if text is None else tokenizer.encode(text, truncation=True, max_length=length, **options)

    def padded(self, tokenizer: Any, encoder: Any, length: int, reader: str) -> tuple[int, ...]:
        """Exactly `length` IDs, for an encoder that reads its padding as it does words."""
        return pad(self.tokens(tokenizer, encoder, length, reader), tokenizer, length)

    def chat(self, tokenizer: Any, **options: Any) -> str | None:
        """The text as a user's turn in the tokenizer's own template."""
        if self.text is None:
            return None
        turn = [{"role": "user", "content": self.text}]
        return tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True, **options)


def pad(ids: Sequence[int], tokenizer: Any, length: int) -> tuple[int, ...]:
    padding = (tokenizer.pad_token_id,) * (length - len(ids))
    return (*padding, *ids) if tokenizer.padding_side == "left" else (*ids, *padding)
