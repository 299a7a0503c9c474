"""The KV cache on a GPU, and the launches that attend over it for a whole batch."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from engine.modeling.backends.cuda import tiles
from engine.modeling.backends.cuda.kernels import attention, launch
from engine.modeling.backends.cuda.kernels.batch import list_tiles
from engine.modeling.backends.cuda.tiles import LEAST_TILE, padded
from engine.modeling.cache_spec import AttentionParams, CacheSize, CacheSpec
from engine.modeling.forward_batch import BLOCK_SIZE, ForwardBatch, SequenceChunk
from engine.modeling.kv_cache import TorchKVCache

SPLITS, RUN_KEYS = 16, 256  # see kernels/attention.py; both set the order of the sums
SPLIT_TOKENS = 32  # up to here a batch leaves the GPU idle, unless each split has a program
TileLists = dict[tuple[int, bool], Tensor]  # by a tile's tokens, and whether it has a window


class TritonKVCache(TorchKVCache):
    def __init__(
        self, spec: CacheSpec, size: CacheSize, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(spec, size, dtype, device)
        self._chip, self._layers, self._device = tiles.Chip.of(device), spec.layers, device

    def compiled(self) -> Self:
        """Runs each form of `attend` once, so that no request waits for the compiler."""
        for tokens in (1, SPLIT_TOKENS + 1):
            batch = ForwardBatch.of([SequenceChunk([0], 0, [0])] * tokens, 1, self._device)
            for layer, (shape, group, params, has_sinks) in enumerate(self._layers):
                key = self.keys[layer].new_zeros(tokens, shape.heads, shape.key_size)
                qkv = key.repeat(1, group, 1), key, key.new_zeros(*key.shape[:2], shape.value_size)
                sinks = key.new_zeros(shape.heads * group).float() if has_sinks else None
                self.attend(layer, batch, qkv, params, sinks)
        return self

    def attend(
        self,
        layer: int,
        batch: ForwardBatch,
        qkv: Sequence[Tensor],
        params: AttentionParams,
        sinks: Tensor | None = None,
    ) -> Tensor:
        # Fresh copies, since another dtype, stride or alignment would be another kernel.
        rows = [self.keys[layer].new_empty(x.shape).copy_(x).flatten(1) for x in qkv]
        tokens, heads, _ = qkv[0].shape
        result = self.values[layer].new_empty(tokens, heads * self.values[layer].shape[2])
        with torch.cuda.device_of(result):
            self.rotate_and_attend(layer, batch, rows, (None, None), params, sinks, result, {})
        return result.view(tokens, heads, -1)

    def rotate_and_attend(
        self,
        layer: int,
        batch: ForwardBatch,
        qkv: Sequence[Tensor],
        angles: tuple[Tensor | None, Tensor | None],
        params: AttentionParams,
        sinks: Tensor | None,
        result: Tensor,
        tile_lists: TileLists,
    ) -> None:
        """Each tensor is [tokens, width], and `angles` are the query's and the key's. The layers
        of one pass share `tile_lists`."""
        keys, values, tokens = self.keys[layer], self.values[layer], len(result)
        (_, heads, key_size), value_size = keys.shape, values.shape[2]
        batch, group = batch.within(params.window), qkv[0].shape[1] // (heads * key_size)
        key_sizes = key_size, padded(key_size, LEAST_TILE)
        value_sizes = value_size, padded(value_size, LEAST_TILE)
        queries, given = keys.new_empty(qkv[0].shape), [*qkv, None, None][:3]
        turned = max((each.shape[1] for each in angles if each is not None), default=0)
        launch(
            attention.rotate_and_store,
            (tokens, heads),
            *(*given, *angles, queries, keys, values, batch.slot_mapping),
            *(0 if each is None else each.stride(0) for each in given),
            *(heads, group, padded(group), turned, *key_sizes, *value_sizes),
            num_warps=2 if key_size <= 256 else 8,
        )

        width = max(key_sizes[1], value_sizes[1])
        tile = tiles.attention_tile(group, width, keys.dtype, self._chip)
        if (kind := (tile.queries // group, bool(params.window))) not in tile_lists:
            tile_lists[kind] = _tile_list(batch, kind[0])
        split_values = split_sums = None
        if is_split := tokens <= SPLIT_TOKENS:
            split_values, split_sums = (
                keys.new_empty(tokens, heads * group, SPLITS, size, dtype=torch.float32)
                for size in (value_size, 2)
            )
        launch(
            attention.attend,
            (len(tile_lists[kind]) * heads, SPLITS if is_split else 1),
            *(queries, keys, values, result, split_values, split_sums),
            *(tile_lists[kind], batch.block_tables, sinks),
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
                *(split_values, split_sums, batch.positions, sinks, result),
                *(*value_sizes, RUN_KEYS, SPLITS),
                num_warps=1,
            )


def _tile_list(batch: ForwardBatch, in_tile: int) -> Tensor:
    chunks = len(batch.block_table_starts)
    listed = batch.positions.new_zeros((len(batch.positions) - 1) // in_tile + chunks, 4)
    starts = batch.query_starts, batch.block_table_starts
    launch(list_tiles, (chunks,), batch.positions, *starts, listed, in_tile, num_warps=1)
    return listed
