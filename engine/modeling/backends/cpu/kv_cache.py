"""The cache that the attention kernel reads: one block after another, each with every layer."""

import itertools
import mmap
from collections.abc import Sequence

import torch

from engine.errors import InputError
from engine.modeling.attention import KVShape
from engine.scheduling.block_manager import BLOCK_SIZE
from engine.system.pages import fresh_pages

_PAGE_FLOATS = mmap.PAGESIZE // 4


def layer_offsets(shapes: Sequence[KVShape]) -> list[int]:
    """Where each layer starts in a block, and then where the last one ends."""
    return [0, *itertools.accumulate(BLOCK_SIZE * each.numbers_per_token for each in shapes)]


class Cache:
    def __init__(self, shapes: Sequence[KVShape], blocks: int) -> None:
        self.shapes = list(shapes)
        self.stride = layer_offsets(shapes)[-1]
        # At a multiple of many pages, one head's blocks would crowd into a few sets of the
        # processor's cache.
        if self.stride % (4 * _PAGE_FLOATS) == 0:
            self.stride += _PAGE_FLOATS
        try:
            self.numbers = fresh_pages(4 * self.stride * blocks).view(torch.float32)
        except OSError as error:  # a limit on address space counts pages that are never written
            raise InputError(
                f"the system refused a cache of {blocks * BLOCK_SIZE:,} tokens "
                f"({error.strerror}), so lower kv_cache_tokens"
            ) from None
