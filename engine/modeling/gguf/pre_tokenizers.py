"""How each byte-level vocabulary splits a text into words. A GGUF file gives only its name."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before has made
    nfc: bool = False
    ignore_merges: bool = False  # a word that is in the vocabulary is one token
    add_bos: bool = False  # where the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"

_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_CL100K = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_THREE_DIGITS}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN3_5 = (
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_TEKKEN = "|".join([*_CASED_WORDS, _DIGIT, rf"{_SYMBOLS}[\r\n/]*", _SPACES])
_O200K = "|".join(
    [
        *(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS),
        _THREE_DIGITS,
        rf"{_SYMBOLS}[\r\n/]*",
        _SPACES,
    ]
)

_LLAMA3 = PreTokenizer((_CL100K,), ignore_merges=True, add_bos=True)
_MISTRAL = PreTokenizer((_TEKKEN,), ignore_merges=True, add_bos=True)
_STARCODER = PreTokenizer((_DIGIT, _GPT2))

# By `tokenizer.ggml.pre`, which names the first model that llama.cpp met with that tokenizer.
PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2,)),
    "granite-docling": PreTokenizer((_GPT2,)),
    "olmo": PreTokenizer((_GPT2,), nfc=True),
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "refact": _STARCODER,  # Granite 3
    "dbrx": PreTokenizer((_CL100K,)),  # Granite 4, OLMo 2 and 3, Phi-4
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "lfm2": _LLAMA3,
    "smaug-bpe": _LLAMA3._replace(add_bos=False),  # SmolLM3
    "qwen2": PreTokenizer((_QWEN2,), nfc=True),
    "deepseek-r1-qwen": PreTokenizer((_QWEN2,), nfc=True),
    "qwen35": PreTokenizer((_QWEN3_5,), nfc=True),
    "tekken": _MISTRAL,
    "pixtral": _MISTRAL,
    "gpt-4o": PreTokenizer((_O200K,), ignore_merges=True),  # gpt-oss, Phi-4-mini
}
