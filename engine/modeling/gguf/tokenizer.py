"""Rebuilds a model's Hugging Face tokenizer from the vocabulary in its GGUF file.

Transformers' own reader takes several times as long, and guesses where it does not know the file's
pre-tokenizer.
"""

import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import TokenizersBackend

from engine.errors import InputError, one_line
from engine.modeling.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # GGUF's token types
_SPACE = "▁"  # as SentencePiece writes it
_FILLER = re.compile(r"\[PAD\d+\]")  # the converter's name for an embedding that has no token
_MARKER = re.compile(r"<.+>|\[.+\]")

# Transformers' name for each of the file's `*_token_id`.
_ROLES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
    "mask": "mask_token",
}
# A file holds one EOS, though its model may have had several, so the others are known by name.
_END_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
)
# Gemma 4's are special, but the converter calls them user-defined so that llama.cpp prints them.
_GEMMA4_SPECIAL = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)
# No key holds what is peculiar to Phi's tokenizers, and some files call the model a Llama. So each
# is known by tokens of its own.
_PHI3, _PHI4, _PHI4_MINI = "<|placeholder6|>", "<|dummy_85|>", {"<|tag|>", "<|/tool_call|>"}


class GGUFTokenizer(TokenizersBackend):  # type: ignore[misc]
    def __init__(self, backend: Tokenizer, **settings: Any) -> None:
        self._tokenizer = backend  # as `tokenizer_object` it would be copied, which is slow
        super().__init__(**settings)


def tokenizer_of(metadata: Mapping[str, Any], **how: Any) -> Any | None:
    """`how` overrides the file's settings, as in `add_bos_token=True`."""
    if not _has_tokenizer(metadata):
        return None
    model = _value(metadata, "ggml.model", str)
    if model not in ("gpt2", "llama", "gemma4"):
        raise _unsupported("model", model)
    pre = _pre_tokenizer(metadata) if model == "gpt2" else None
    vocabulary = _Vocabulary(metadata)
    settings = {
        **{name: vocabulary.token_for(role) for role, name in _ROLES.items()},
        "add_bos_token": _value(metadata, "ggml.add_bos_token", bool, not pre or pre.add_bos),
        "add_eos_token": _value(metadata, "ggml.add_eos_token", bool, False),
    }
    try:
        backend = _byte_level(vocabulary, pre) if pre else _sentencepiece(vocabulary)
        backend.add_tokens(_added_tokens(vocabulary))
        tokenizer = GGUFTokenizer(backend, chat_template=_chat_template(metadata))
        # Not as arguments: those would become added tokens, and some files name a letter as BOS.
        for name, value in (settings | how).items():
            setattr(tokenizer, name, value)
    except InputError:
        raise
    except Exception as error:  # the tokenizers library has no narrower class
        raise InputError(f"its tokenizer does not load: {one_line(error)}") from error
    return tokenizer


def end_token_ids(metadata: Mapping[str, Any]) -> list[int]:
    """The tokens that end a text, EOS first."""
    if _has_tokenizer(metadata):
        return _Vocabulary(metadata).end_token_ids()
    stated = (_value(metadata, f"ggml.{role}_token_id", int) for role in ("eos", "eot", "eom"))
    return list(dict.fromkeys(token for token in stated if token is not None))


class _Vocabulary:
    """A file's tokens, checked, and spelled as the original tokenizer has them."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.metadata, self.model = metadata, _value(metadata, "ggml.model", str)
        tokens = _array(metadata, "tokens", str)
        self.stated_size = len(tokens)
        types = self.per_token("token_type", int) or [_NORMAL] * len(tokens)
        if unknown := {*types} - {*range(_NORMAL, _BYTE + 1)}:
            raise InputError(f"its tokenizer.ggml.token_type has the unknown type {min(unknown)}")
        self.roles = self._read_roles()

        # With the fillers at the end, the model could write ids that the original cannot decode.
        size, least = len(tokens), max(self.roles.values(), default=0) + 1
        while size > least and types[size - 1] != _NORMAL and _FILLER.fullmatch(tokens[size - 1]):
            size -= 1
        self.tokens: list[str] = tokens[:size]
        self.types: list[int] = types[:size]
        self.ids = dict(zip(self.tokens, range(size), strict=True))
        if len(self.ids) < size:
            twice = next(token for n, token in enumerate(self.tokens) if self.ids[token] != n)
            raise InputError(f"its tokenizer.ggml.tokens has {twice!r} twice")
        if self.model == "llama":
            self._respell_spaces()

    def per_token(self, key: str, *kinds: type) -> list[Any]:
        values = _array(self.metadata, key, *kinds)
        if values and len(values) != self.stated_size:
            raise InputError(
                f"its tokenizer.ggml.{key} has {len(values)} entries for {self.stated_size} tokens"
            )
        return values

    def token_for(self, role: str) -> str | None:
        return self.tokens[self.roles[role]] if role in self.roles else None

    def end_token_ids(self) -> list[int]:
        stated = [self.roles[role] for role in ("eos", "eot", "eom") if role in self.roles]
        named = {name: self.ids[name] for name in _END_TOKENS if name in self.ids}
        if "</s>" in named and self.types[named["</s>"]] != _CONTROL:
            del named["</s>"]  # Gemma and Qwen have it as an HTML tag
        # In gpt-oss, <|end|> closes the thought, and the answer follows.
        goes_on = named.get("<|end|>") if "<|return|>" in named else None
        return [token for token in dict.fromkeys([*stated, *named.values()]) if token != goes_on]

    def _read_roles(self) -> dict[str, int]:
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self.model == "llama" else {}
        roles = {}
        for role in (*_ROLES, "eot", "eom"):
            key = f"ggml.{role}_token_id"
            if (token := _value(self.metadata, key, int, usual.get(role))) is None:
                continue
            if not 0 <= token < self.stated_size:
                raise InputError(
                    f"its tokenizer.{key} is {token}, but it has {self.stated_size} tokens"
                )
            roles[role] = token
        return roles

    def _respell_spaces(self) -> None:
        """The converter writes Gemma's runs of ▁ as real spaces."""
        for n in [n for n, kind in enumerate(self.types) if kind == _USER_DEFINED]:
            token = self.tokens[n]
            if not token.strip(" ") and (run := _SPACE * len(token)) not in self.ids:
                self.tokens[n], self.ids[run] = run, self.ids.pop(token)


def _pre_tokenizer(metadata: Mapping[str, Any]) -> PreTokenizer:
    name = _value(metadata, "ggml.pre", str)
    if name not in PRE_TOKENIZERS:
        raise _unsupported("pre", name)
    return PRE_TOKENIZERS[name]


def _byte_level(vocabulary: _Vocabulary, pre: PreTokenizer) -> Tokenizer:
    merges = _stated_merges(vocabulary)
    backend = Tokenizer(BPE(vocabulary.ids, merges, ignore_merges=pre.ignore_merges))
    if _value(vocabulary.metadata, "ggml.normalizer.nfc", bool, pre.nfc):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(vocabulary: _Vocabulary) -> Tokenizer:
    metadata, has_scores = vocabulary.metadata, vocabulary.model == "llama"
    merges = _merges_from_scores(vocabulary) if has_scores else _stated_merges(vocabulary)
    unknown = vocabulary.token_for("unknown")
    backend = Tokenizer(
        BPE(vocabulary.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    escape = normalizers.Replace(" ", _SPACE)
    scheme = _value(metadata, "ggml.metaspace.prepend_scheme", str, "first")
    if not _value(metadata, "ggml.add_space_prefix", bool, has_scores) or scheme == "never":
        backend.normalizer = escape
    else:
        decoding.append(decoders.Strip(" ", left=1))
        if _PHI3 in vocabulary.ids:
            # A space after each added token, and before a leading space too.
            backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), escape])
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _stated_merges(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    if "tokenizer.ggml.merges" not in vocabulary.metadata:
        raise InputError("it has no tokenizer.ggml.merges")
    ids, merges = vocabulary.ids, []
    for merge in _array(vocabulary.metadata, "merges", str):
        left, _, right = merge.partition(" ")
        # The library names an unknown part itself, but can panic on an unknown result.
        if not right or left + right not in ids:
            raise InputError(f"its tokenizer.ggml.merges has {merge!r}, which makes no token")
        merges.append((left, right))
    return merges


def _merges_from_scores(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece with the highest score."""
    if not (scores := vocabulary.per_token("scores", float, int)):
        raise InputError("it has no tokenizer.ggml.scores")
    rows = [*zip(vocabulary.tokens, vocabulary.types, scores, strict=False)]
    pieces = {token: score for token, kind, score in rows if kind == _NORMAL}
    # Runs of spaces tie, and grow from the left if the longest ranks first.
    runs = sorted((token for token in vocabulary.tokens if not token.strip(_SPACE)), reverse=True)
    if len({*pieces.values()}) == 1:  # a file made from tokenizer.json has only the ids' order
        pieces |= dict.fromkeys(runs, float("-inf"))
    for run in runs:
        pieces[run] = pieces.pop(run, float("inf"))  # a user-defined piece comes before all others
    known = set(pieces)  # quicker to search
    return [
        (left, right)
        for piece in sorted(pieces, key=pieces.__getitem__, reverse=True)
        for at in range(len(piece) - 1, 0, -1)
        if (right := piece[at:]) in known and (left := piece[:at]) in known
    ]


def _added_tokens(vocabulary: _Vocabulary) -> list[AddedToken]:
    tokens, types, ids = vocabulary.tokens, vocabulary.types, vocabulary.ids
    special = {n: kind != _USER_DEFINED for n, kind in enumerate(types) if _NORMAL < kind < _UNUSED}
    # A filler is never text. Older converters left some of the others normal or user-defined.
    markers = [n for n, kind in enumerate(types) if kind == _UNUSED]
    markers += [*vocabulary.roles.values(), *vocabulary.end_token_ids()]
    if vocabulary.model == "gemma4":
        markers += [ids[name] for name in _GEMMA4_SPECIAL if name in ids]
    special |= {n: True for n in markers if types[n] != _BYTE and _MARKER.fullmatch(tokens[n])}
    return [
        AddedToken(tokens[n], special=is_special, normalized=False, **_strips(tokens[n], ids))
        for n, is_special in sorted(special.items())
    ]


def _strips(token: str, ids: Mapping[str, int]) -> dict[str, bool]:
    """Phi's added tokens take in the white space beside them."""
    if _PHI4 in ids:
        return {"lstrip": True, "rstrip": True}
    is_plain = token in ("<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>")
    return {"rstrip": not is_plain and (_PHI3 in ids or ids.keys() >= _PHI4_MINI)}


def _chat_template(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    default: str | None = _value(metadata, "chat_template", str)
    prefix = "tokenizer.chat_template."
    names = [key.removeprefix(prefix) for key in metadata if key.startswith(prefix)]
    named = {name: _value(metadata, f"chat_template.{name}", str) for name in names}
    return ({"default": default} | named if default else named) if named else default


def _has_tokenizer(metadata: Mapping[str, Any]) -> bool:
    is_absent = _value(metadata, "ggml.model", str) in ("none", "no_vocab")
    return not is_absent and metadata.get("tokenizer.ggml.tokens", []) != []


def _value(metadata: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    value = metadata.get(f"tokenizer.{key}", default)
    if value is not None and type(value) is not kind:
        raise InputError(f"its tokenizer.{key} must be {kind.__name__}, not {type(value).__name__}")
    return value


def _array(metadata: Mapping[str, Any], key: str, *kinds: type) -> list[Any]:
    values: list[Any] = _value(metadata, f"ggml.{key}", list, [])
    if others := {*map(type, values)} - {*kinds}:
        raise InputError(
            f"its tokenizer.ggml.{key} must hold {kinds[0].__name__}, not {others.pop().__name__}"
        )
    return values


def _unsupported(key: str, name: str | None) -> InputError:
    problem = "is missing" if name is None else f"{name!r:.60} is not supported"
    return InputError(
        f"its tokenizer.ggml.{key} {problem}; set the option tokenizer to the original model's name"
    )
