"""What a GGUF file states about its model, each value checked as it is read."""

import math
from collections.abc import Callable
from typing import Any

from engine.errors import InputError
from engine.modeling.gguf.header import Header
from engine.modeling.gguf.tensor import StoredTensor
from engine.modeling.weights.weight import FLOATS

# Several times those of any published model. The experts are those of all layers together.
MOST_LAYERS, MOST_EXPERTS, MOST_HEAD_SIZE, MOST_WIDTH = 512, 1 << 17, 1 << 12, 1 << 20
MOST_TOKENS = (1 << 31) - 1


class Settings:
    """A key is named without its architecture's prefix. With no default, it must be there."""

    def __init__(self, header: Header, architecture: str) -> None:
        self._metadata, self.tensors, self.architecture = *header, architecture
        blocks = self.count("block_count", most=MOST_LAYERS)
        # The last blocks may be a draft head, which is no part of the model.
        drafting = self.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
        self.layers = blocks - drafting
        self.unused = tuple(f"blk.{layer}." for layer in range(self.layers, blocks))
        self.hidden = self.count("embedding_length")
        self.heads = self.count("attention.head_count")
        head_size = self.hidden // self.heads
        self.head_size = self.count("attention.key_length", head_size, most=MOST_HEAD_SIZE)
        self.experts = self.count("expert_count", 0, least=0, most=MOST_EXPERTS // self.layers)
        if self.experts:  # a graph of too many would take seconds to build, before it is checked
            stacked = self.tensor(f"blk.{self.layers - 1}.ffn_down_exps.weight").shape[0]
            self._checked("expert_count", None, lambda x: x == stacked, f"{stacked}, as stored")

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"{self.architecture}.{key}", default)

    def count(
        self, key: str, default: int | None = None, least: int = 1, most: int = MOST_WIDTH
    ) -> int:
        def is_valid(x: Any) -> bool:
            return type(x) is int and least <= x <= most

        return int(self._checked(key, default, is_valid, f"from {least:,} to {most:,}"))

    def number(self, key: str, default: float | None = None) -> float:
        """It is 0 only where its default is, and then means that the file does not use it."""

        def is_valid(x: Any) -> bool:
            return type(x) in (int, float) and (0 < x < math.inf or x == default)

        return float(self._checked(key, default, is_valid, "a positive number"))

    def per_layer(self, key: str, default: int | list[bool] | None = None) -> list[int]:
        """The file has one count or flag for all layers, or one for each."""

        def listed(x: Any) -> list[Any]:
            return x[: self.layers] if isinstance(x, list) else [x] * self.layers

        def is_valid(x: Any) -> bool:
            valid = [isinstance(each, int) and 0 <= each <= MOST_WIDTH for each in listed(x)]
            return sum(valid) == self.layers

        wanted = f"a count or flag for each of its {self.layers} layers"
        return [*map(int, listed(self._checked(key, default, is_valid, wanted)))]

    def but_every(self, period: int) -> list[bool]:
        """For each layer, whether it is not the last of its period. With 0, none is the last."""
        return [not period or (layer + 1) % period != 0 for layer in range(self.layers)]

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise InputError(f"it has no tensor {name}")
        return self.tensors[name]

    def factors(self, name: str, count: int) -> list[float]:
        """A tensor that is part of the config."""
        tensor = self.tensor(name)
        if tensor.shape == (count,) and tensor.type.name in FLOATS:
            values: list[float] = tensor.as_weight().read().tolist()
            if all(each > 0 for each in values):
                return values
        raise InputError(f"its tensor {name} is not {count} positive numbers")

    def _checked(self, key: str, default: Any, is_valid: Callable[[Any], bool], wanted: str) -> Any:
        if (value := self.get(key, default)) is None:
            raise InputError(f"it has no key {self.architecture}.{key}")
        if not is_valid(value):
            shown = value[:8] if isinstance(value, list | str) else value
            raise InputError(f"its {self.architecture}.{key} must be {wanted}, not {shown!r:.80}")
        return value
