"""A cache as the kernels read it. A block has every layer with a window, or every other one."""

import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.errors import InputError
from engine.modeling.backends.cpu import abi
from engine.modeling.cache_spec import AttentionLayer, CacheSize, CacheSpec
from engine.modeling.forward_batch import BLOCK_SIZE, ForwardBatch
from engine.modeling.recurrent_state import RecurrentState
from engine.system.pages import fresh_pages


class CacheMemory:
    def __init__(self, spec: CacheSpec, size: CacheSize, dtype: torch.dtype) -> None:
        try:
            self.blocks, self.window_blocks = (
                _blocks(
                    size.blocks_of(has_window), numbers_in_block(spec.layers, has_window), dtype
                )
                for has_window in (False, True)
            )
            self.state = RecurrentState(spec.state, size, torch.device("cpu"))
        except OSError as error:  # a limit on address space counts pages that are never written
            raise InputError(
                f"the system refused a cache of {size.blocks * BLOCK_SIZE:,} tokens "
                f"({error.strerror}), so lower kv_cache_tokens"
            ) from None

    def lend_to(self, call: abi.Pass, batch: ForwardBatch, with_state: bool) -> None:
        call.blocks = _addresses(self.blocks, batch)
        call.window_blocks = _addresses(self.window_blocks, batch.within(window=True))
        call.cache_format = abi.FORMATS.index(self.blocks.dtype)
        state, spans = self.state, batch.state_spans
        if with_state:
            assert len(spans) == 3 * len(batch.chunks), "a chunk has no recurrent state"
            first = state.slots.data_ptr()
            addresses = spans.data_ptr(), first, first + 4 * state.matrices.shape[1]
            call.state = abi.RecurrentState(
                *addresses, state.slots.shape[1], *state.inputs.shape[1:]
            )


def numbers_in_block(layers: Sequence[AttentionLayer], has_window: bool) -> int:
    return BLOCK_SIZE * CacheSpec(layers).numbers_per_token(has_window)


def _blocks(count: int, stride: int, dtype: torch.dtype) -> Tensor:
    if not stride:
        return torch.empty(count, 0, dtype=dtype)
    # At a multiple of many pages, one head's blocks would crowd into a few sets of the
    # processor's cache.
    if stride % (4 * (page := mmap.PAGESIZE // dtype.itemsize)) == 0:
        stride += page
    return fresh_pages(dtype.itemsize * stride * count).view(dtype).view(count, stride)


def _addresses(blocks: Tensor, batch: ForwardBatch) -> abi.Blocks:
    tensors = batch.slot_mapping, batch.block_table_starts, blocks
    return abi.Blocks(*map(Tensor.data_ptr, tensors), blocks.shape[1])
