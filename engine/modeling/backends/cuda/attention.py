"""Attention on a GPU: one launch for the whole batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.errors import one_line, warn
from engine.modeling.attention import (
    Attention,
    AttentionParams,
    KVShape,
    ReferenceAttention,
    SlotCache,
)
from engine.modeling.forward_batch import ForwardBatch, SequenceChunk
from engine.scheduling.block_manager import BLOCK_SIZE

LEAST_TILE = 16  # what the GPU's matrix instructions take
TILE_BYTES = 16_384  # of keys or queries, so that a few tiles fit any GPU's shared memory


class BatchedAttention(SlotCache):
    def __call__(
        self,
        layer: int,
        batch: ForwardBatch,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
    ) -> Tensor:
        from engine.modeling.backends.cuda import kernels  # a CPU build of torch has no Triton

        keys, values = self.keys[layer], self.values[layer]
        (tokens, heads, key_size), value_size = key.shape, value.shape[2]
        widths = _width(key_size), _width(value_size)
        sizes = heads, key_size, widths[0], value_size, widths[1]
        group = query.shape[1] // heads
        most = max(LEAST_TILE, min(64, TILE_BYTES // (max(widths) * keys.itemsize)))
        queries = group * max(chunk.end - chunk.start for chunk in batch.chunks)
        tile = most if queries > 4 * LEAST_TILE else LEAST_TILE

        result = values.new_empty(tokens, query.shape[1], value_size)
        with torch.cuda.device_of(result):
            new = key.contiguous(), value.contiguous()
            kernels.store[tokens, heads](
                *new, keys, values, batch.slot_mapping, *sizes, num_warps=1
            )
            kernels.attend[len(batch.block_table_starts), heads, -(-queries // tile)](
                *(query.contiguous(), keys, values, result),
                *(
                    batch.positions,
                    batch.query_starts,
                    batch.block_table_starts,
                    batch.block_tables,
                ),
                *(float(params.scale), params.softcap, params.window),
                *(*sizes, group, BLOCK_SIZE, tile, most),
                num_stages=2,
            )
        return result


def _width(size: int) -> int:
    """Triton's tiles are powers of two."""
    return max(LEAST_TILE, 1 << (size - 1).bit_length())


def gpu_attention(
    shapes: Sequence[KVShape], blocks: int, dtype: torch.dtype, device: torch.device
) -> Attention:
    """The batched form if it runs here. Triton compiles at first use, and needs a C compiler."""
    try:
        for shape in set(shapes):
            _try_out(shape, dtype, device)
    except Exception as error:
        warn(f"using slow attention, a sequence at a time: {one_line(error)}")
        return ReferenceAttention(shapes, blocks, dtype, device)
    return BatchedAttention(shapes, blocks, dtype, device)


def _try_out(shape: KVShape, dtype: torch.dtype, device: torch.device) -> None:
    """A first token sees itself alone, so it gets its own value."""
    key = torch.ones(1, shape.heads, shape.key_size, dtype=dtype, device=device)
    value = torch.full((1, shape.heads, shape.value_size), 3, dtype=dtype, device=device)
    attention = BatchedAttention([shape], 1, dtype, device)
    batch = ForwardBatch.of([SequenceChunk([0], 0, [0])], 1, device)
    if not attention(0, batch, key, key, value, AttentionParams(1)).equal(value):
        raise RuntimeError("the Triton kernel gave a wrong result")
