"""The KV cache on a GPU, and the launches that attend over it for a whole batch."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from engine.modeling.backends.cuda import tiles
from engine.modeling.backends.cuda.kernels import attention, launch
from engine.modeling.backends.cuda.kernels.batch import list_tiles
from engine.modeling.backends.cuda.tiles import LEAST_TILE, padded
from engine.modeling.forward_batch import BLOCK_SIZE, ForwardBatch, SequenceChunk
from engine.modeling.kv_cache import AttentionLayer, AttentionParams, KVShape, TorchKVCache

SPLITS, RUN_KEYS = 16, 256  # see kernels/attention.py; both set the order of the sums
SPLIT_TOKENS = 32  # up to here a batch leaves the GPU idle, unless each split has a program


class TritonKVCache(TorchKVCache):
    def __init__(
        self, shapes: Sequence[KVShape], blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(shapes, blocks, dtype, device)
        self._chip = tiles.Chip.of(device)

    def compiled_for(self, layers: Sequence[AttentionLayer]) -> Self:
        """Runs each form of `attend` once, so that no request waits for the compiler."""
        for tokens in (1, SPLIT_TOKENS + 1):
            batch = ForwardBatch.of([SequenceChunk([0], 0, [0])] * tokens, 1, self.keys[0].device)
            for layer, ((heads, key_size, value_size), group, params) in enumerate(layers):
                key = self.keys[layer].new_zeros(tokens, heads, key_size)
                value = key.new_zeros(tokens, heads, value_size)
                self.attend(layer, batch, [key.repeat(1, group, 1), key, value], params)
        return self

    def attend(
        self, layer: int, batch: ForwardBatch, qkv: Sequence[Tensor], params: AttentionParams
    ) -> Tensor:
        # Fresh copies, since another dtype, stride or alignment would be another kernel.
        rows = [self.keys[layer].new_empty(x.shape).copy_(x).flatten(1) for x in qkv]
        tokens, heads, _ = qkv[0].shape
        result = self.values[layer].new_empty(tokens, heads * qkv[2].shape[2])
        with torch.cuda.device_of(result):
            self.rotate_and_attend(layer, batch, rows, None, params, result, {})
        return result.view(tokens, heads, -1)

    def rotate_and_attend(
        self,
        layer: int,
        batch: ForwardBatch,
        qkv: Sequence[Tensor],
        angles: Tensor | None,
        params: AttentionParams,
        result: Tensor,
        tile_lists: dict[int, Tensor],
    ) -> None:
        """Each tensor is [tokens, width]. The layers of one pass share `tile_lists`."""
        keys, values, tokens = self.keys[layer], self.values[layer], len(result)
        (_, heads, key_size), value_size = keys.shape, values.shape[2]
        group = qkv[0].shape[1] // qkv[1].shape[1]
        key_sizes = key_size, padded(key_size, LEAST_TILE)
        value_sizes = value_size, padded(value_size, LEAST_TILE)
        queries = keys.new_empty(qkv[0].shape)
        launch(
            attention.rotate_and_store,
            (tokens, heads),
            *(*qkv, angles, queries, keys, values, batch.slot_mapping),
            *(each.stride(0) for each in qkv),
            *(heads, group, padded(group), *key_sizes, *value_sizes),
            num_warps=2,
        )

        width = max(key_sizes[1], value_sizes[1])
        tile = tiles.attention_tile(group, width, keys.dtype, self._chip)
        if (in_tile := tile.queries // group) not in tile_lists:
            tile_lists[in_tile] = _tile_list(batch, in_tile)
        split_values = split_sums = None
        if is_split := tokens <= SPLIT_TOKENS:
            split_values, split_sums = (
                keys.new_empty(tokens, heads * group, SPLITS, size, dtype=torch.float32)
                for size in (value_size, 2)
            )
        launch(
            attention.attend,
            (len(tile_lists[in_tile]) * heads, SPLITS if is_split else 1),
            *(queries, keys, values, result, split_values, split_sums),
            *(tile_lists[in_tile], batch.block_tables),
            *(float(params.scale), params.softcap, params.window),
            *(heads, group, *key_sizes, *value_sizes, BLOCK_SIZE),
            *(tile.queries, tile.keys, RUN_KEYS // tile.keys, SPLITS),
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=keys.dtype == torch.float32,
            maxnreg=255,  # or the assembler may spill some to fit in one more program
        )
        if is_split:
            launch(
                attention.merge,
                (tokens, heads * group),
                *(split_values, split_sums, batch.positions, result),
                *(*value_sizes, RUN_KEYS, SPLITS),
                num_warps=1,
            )


def _tile_list(batch: ForwardBatch, in_tile: int) -> Tensor:
    chunks = len(batch.block_table_starts)
    listed = batch.positions.new_zeros((len(batch.positions) - 1) // in_tile + chunks, 4)
    starts = batch.query_starts, batch.block_table_starts
    launch(list_tiles, (chunks,), batch.positions, *starts, listed, in_tile, num_warps=1)
    return listed
