"""The tokens of a text that follows another, such as a label or a marker."""

from functools import partial
from typing import Any


def encode_continuation(tokenizer: Any, text: str, split_special_tokens: bool = False) -> list[int]:
    """SentencePiece puts a space before a text, unless it comes after a line end."""
    how = {"add_special_tokens": False, "split_special_tokens": split_special_tokens}
    encode = partial(tokenizer.encode, verbose=False, **how)
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    lead, alone = encode("\n"), encode(text)
    if decode(lead + alone) == decode(lead) + text:
        return list(alone)
    after = encode(f"\n{text}")
    return list(after[len(lead) :] if after[: len(lead)] == lead else alone)
