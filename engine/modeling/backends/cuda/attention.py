"""Attention on a GPU: one launch for the whole batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.errors import one_line, warn
from engine.modeling.forward_batch import BLOCK_SIZE, ForwardBatch, SequenceChunk
from engine.modeling.kv_cache import AttentionParams, KVShape, TorchKVCache

LEAST_TILE = 16  # what the GPU's matrix instructions take
TILE_BYTES = 16_384  # of keys or queries, so that a few tiles fit any GPU's shared memory


class TritonKVCache(TorchKVCache):
    def attend(
        self, layer: int, batch: ForwardBatch, qkv: Sequence[Tensor], params: AttentionParams
    ) -> Tensor:
        from engine.modeling.backends.cuda import kernels  # a CPU build of torch has no Triton

        keys, values = self.keys[layer], self.values[layer]
        query, key, value = (each.to(keys.dtype).contiguous() for each in qkv)
        (tokens, heads, key_size), value_size = key.shape, value.shape[2]
        widths = _width(key_size), _width(value_size)
        sizes = heads, key_size, widths[0], value_size, widths[1]
        group = query.shape[1] // heads
        most = max(LEAST_TILE, min(64, TILE_BYTES // (max(widths) * keys.itemsize)))
        queries = group * max(chunk.end - chunk.start for chunk in batch.chunks)
        tile = most if queries > 4 * LEAST_TILE else LEAST_TILE

        result = values.new_empty(tokens, query.shape[1], value_size)
        with torch.cuda.device_of(result):
            stored = key, value, keys, values, batch.slot_mapping
            kernels.store[tokens, heads](*stored, *sizes, num_warps=1)
            kernels.attend[len(batch.chunks), heads, -(-queries // tile)](
                *(query, keys, values, result, batch.positions, batch.query_starts),
                *(batch.block_table_starts, batch.block_tables),
                *(float(params.scale), params.softcap, params.window),
                *(*sizes, group, BLOCK_SIZE, tile, most),
                num_stages=2,
            )
        return result


def _width(size: int) -> int:
    """Triton's tiles are powers of two."""
    return max(LEAST_TILE, 1 << (size - 1).bit_length())


def kv_cache_on(
    shapes: Sequence[KVShape], blocks: int, dtype: torch.dtype, device: torch.device
) -> TorchKVCache:
    is_fast = device.type == "cuda" and triton_runs(shapes, dtype, device)
    return (TritonKVCache if is_fast else TorchKVCache)(shapes, blocks, dtype, device)


def triton_runs(shapes: Sequence[KVShape], dtype: torch.dtype, device: torch.device) -> bool:
    """It compiles at first use, and needs a C compiler. A first token must get its own value."""
    batch = ForwardBatch.of([SequenceChunk([0], 0, [0])], 1, device)
    try:
        for shape in set(shapes):
            key = torch.ones(1, shape.heads, shape.key_size, dtype=dtype, device=device)
            value = key.new_full((1, shape.heads, shape.value_size), 3)
            cache = TritonKVCache([shape], 1, dtype, device)
            if not cache.attend(0, batch, (key, key, value), AttentionParams(1)).equal(value):
                raise RuntimeError("the Triton kernel gave a wrong result")
    except Exception as error:
        warn(f"using slow attention, a sequence at a time: {one_line(error)}")
        return False
    return True
