"""The launches of convolutions and recurrences."""

from collections.abc import Sequence

from torch import Tensor

from engine.modeling import ops
from engine.modeling.backends.cuda.kernels import launch, recurrent
from engine.modeling.backends.cuda.tiles import padded
from engine.modeling.forward_batch import ForwardBatch
from engine.modeling.graph import StatePlace
from engine.modeling.recurrent_state import RecurrentState

TILE, TOKENS, MOST_SHARES = 256, 4, 64  # of a convolution
COLUMNS = 32  # of a recurrence's strip; it sets the order of the sums


class RecurrentLayer:
    """One operation's part of the state, for one batch."""

    def __init__(self, batch: ForwardBatch, state: RecurrentState, place: StatePlace) -> None:
        self._batch, self._state, self._place = batch, state, place
        self._chunks = len(batch.state_spans) // 3

    def convolve(
        self, op: ops.Convolution, x: Tensor, vectors: Sequence[Tensor], y: Tensor
    ) -> None:
        shares = min(MOST_SHARES, -(-len(x) // (self._chunks * TOKENS)))
        launch(
            recurrent.convolve,
            (self._chunks, -(-op.width // TILE), shares),
            *(*self._ring(0), x, x.stride(0), op.width, *vectors, y),
            *(op.size, op.activation, TOKENS, TILE),
        )
        self._keep([x], op.size - 1)

    def delta_rule(
        self, op: ops.DeltaRule, inputs: Sequence[Tensor], vectors: Sequence[Tensor], y: Tensor
    ) -> None:
        value_size, group = op.width // op.heads, op.heads * op.key_size // op.key.width
        launch(
            recurrent.delta_rule,
            (self._chunks, op.heads, -(-value_size // COLUMNS)),
            *(*self._ring(0), *inputs, *(each.stride(0) for each in inputs), *vectors),
            *(self._state.matrices[:, self._place.matrices :], y),
            *(op.heads, group, op.key_size, padded(op.key_size), value_size, COLUMNS),
        )
        if self._state.lookahead:
            self._keep(inputs[1:], 0)

    def _keep(self, inputs: Sequence[Tensor], history: int) -> None:
        column = 0
        for x in inputs:
            grid = self._chunks, -(-x.shape[1] // TILE)
            arguments = x, x.stride(0), x.shape[1], history, TILE
            launch(recurrent.keep_inputs, grid, *self._ring(column), *arguments)
            column += x.shape[1]

    def _ring(self, column: int) -> tuple[object, ...]:
        """The arguments with which each kernel begins."""
        batch, rings = self._batch, self._state.inputs[:, :, self._place.inputs + column :]
        layout = batch.query_starts, batch.positions, batch.state_spans
        return *layout, rings, *rings.stride()[:2], rings.shape[1]
