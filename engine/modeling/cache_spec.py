"""What a model keeps of a sequence, and how much of that a cache has room for."""

from collections.abc import Sequence
from typing import NamedTuple


class KVShape(NamedTuple):
    """What one layer stores for each token."""

    heads: int
    key_size: int
    value_size: int

    @property
    def numbers_per_token(self) -> int:
        return self.heads * (self.key_size + self.value_size)


class AttentionParams(NamedTuple):
    scale: float
    window: int | None = None  # a query sees this many keys at most, its own included
    softcap: float | None = None


class AttentionLayer(NamedTuple):
    shape: KVShape
    group: int  # the query heads that share a key head
    params: AttentionParams
    has_sinks: bool = False

    @property
    def has_window(self) -> bool:
        return bool(self.params.window)


class StateShape(NamedTuple):
    """What recurrent layers keep of a sequence, however long it is. See recurrent_state.py."""

    matrix_numbers: int = 0
    input_width: int = 0  # of one token
    history: int = 0  # the earlier tokens that a convolution reads

    def beside(self, other: "StateShape") -> "StateShape":
        sums = self.matrix_numbers + other.matrix_numbers, self.input_width + other.input_width
        return StateShape(*sums, max(self.history, other.history))

    def input_rows(self, lookahead: int) -> int:
        return max(1, self.history + lookahead)

    def slot_bytes(self, lookahead: int) -> int:
        return 4 * (self.matrix_numbers + self.input_rows(lookahead) * self.input_width)


class CacheSpec(NamedTuple):
    layers: Sequence[AttentionLayer]  # those that store keys and values
    state: StateShape = StateShape()
    hidden_size: int = 0  # of each token's hidden state, where a draft head reads those

    @property
    def window(self) -> int:
        """The widest, or 0. All layers with a window share one block table."""
        return max((layer.params.window or 0 for layer in self.layers), default=0)

    @property
    def has_state(self) -> bool:
        return self.state.input_width > 0

    def numbers_per_token(self, has_window: bool) -> int:
        """Of the layers with a window, or of those without and the hidden states."""
        own = sum(x.shape.numbers_per_token for x in self.layers if x.has_window == has_window)
        return own if has_window else own + self.hidden_size


class CacheSize(NamedTuple):
    blocks: int
    window_blocks: int = 0  # with none, layers with a window keep every token, as the others do
    state_slots: int = 0
    lookahead: int = 0  # the most drafted tokens that recurrent state must be able to take back

    def blocks_of(self, has_window: bool) -> int:
        return self.window_blocks if has_window and self.window_blocks else self.blocks
