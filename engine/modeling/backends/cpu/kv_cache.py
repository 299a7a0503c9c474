"""The KV cache as the attention kernel reads it: block after block, each with every layer."""

import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.errors import InputError
from engine.modeling import graph as g
from engine.modeling.backends.cpu.matrix import Packer
from engine.modeling.backends.cpu.program import Program, floats_in_block
from engine.modeling.forward_batch import BLOCK_SIZE, ForwardBatch
from engine.modeling.kv_cache import AttentionParams, KVShape
from engine.system.pages import Arena, fresh_pages

_PAGE_FLOATS = mmap.PAGESIZE // 4


class CpuKVCache:
    def __init__(self, shapes: Sequence[KVShape], blocks: int) -> None:
        self._shapes, stride = list(shapes), floats_in_block(shapes)
        self._programs: dict[tuple[int, int, AttentionParams], Program] = {}
        # At a multiple of many pages, one head's blocks would crowd into a few sets of the
        # processor's cache.
        if stride % (4 * _PAGE_FLOATS) == 0:
            stride += _PAGE_FLOATS
        try:
            self.blocks = fresh_pages(4 * stride * blocks).view(torch.float32).view(blocks, stride)
        except OSError as error:  # a limit on address space counts pages that are never written
            raise InputError(
                f"the system refused a cache of {blocks * BLOCK_SIZE:,} tokens "
                f"({error.strerror}), so lower kv_cache_tokens"
            ) from None

    def attend(
        self, layer: int, batch: ForwardBatch, qkv: Sequence[Tensor], params: AttentionParams
    ) -> Tensor:
        """For the `transformers` backend. A whole model's program attends by itself."""
        tokens, heads, _ = qkv[0].shape
        if (program := self._programs.get((layer, heads, params))) is None:
            query, key, value = inputs = [g.Input(each[0].numel()) for each in qkv]
            op = g.Attention(query, key, value, layer, qkv[1].shape[1], params)
            program = Program(g.Graph([op], inputs), Packer({}, None, Arena()), self._shapes)
            self._programs[layer, heads, params] = program
        return program.run(batch, self.blocks, *qkv)[0].view(tokens, heads, -1)
