"""All that follows from the options before any weights load, so that a bad call fails early."""

import torch

from engine.blocks import BLOCK_TOKENS, blocks_for
from engine.detokenizer import Vocabulary
from engine.errors import InputError
from engine.modeling.checkpoint import Checkpoint
from engine.modeling.memory import cache_tokens, device_memory
from engine.options.engine import EngineOptions
from engine.prompts import PromptEncoder
from engine.request import RequestBuilder
from engine.sampling.sampler import choose_backend


class Plan:
    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        self.device = device = _choose_device(options.device)
        self.backend = choose_backend(options.sampler, device)
        self.target = Checkpoint(
            "model", str(options.model), options.revision, options.dtype, device
        )
        self.draft = None
        if options.draft not in (None, "none"):
            self.draft = Checkpoint("draft", str(options.draft), None, options.dtype, device)
            _require_one_tokenizer(self.target, self.draft)
        self.context = _context(self.target, options.max_model_len)
        self.encoder = PromptEncoder(self.target.tokenizer, self.target.bos_token_id, self.context)
        self._memory = device_memory(device)
        self._cache_tokens()  # refuses a cache that cannot fit

    def request_builder(self) -> RequestBuilder:
        return RequestBuilder(
            self.encoder,
            Vocabulary(self.target.tokenizer),
            self.target.vocab_size,
            self.target.end_token_ids,
            self.context,
            self._cache_tokens(),
        )

    def _cache_tokens(self) -> int:
        """Its default rests on estimated shapes until the checkpoints are loaded."""
        return cache_tokens(
            self.options.kv_cache_tokens,
            self.options.max_batch_size * blocks_for(self.context) * BLOCK_TOKENS,
            [self.target, self.draft] if self.draft else [self.target],
            self.device,
            self._memory,
        )


def _choose_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return torch.device("cuda" if gpus else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise InputError(f"device is {name}, but torch finds {gpus} GPUs")
    return device


def _require_one_tokenizer(target: Checkpoint, draft: Checkpoint) -> None:
    if target.tokenizer is None or draft.tokenizer is None:
        return
    if target.tokenizer.get_vocab() != draft.tokenizer.get_vocab():
        raise InputError(f"{draft.label} and {target.label} have different tokenizers")


def _context(target: Checkpoint, max_model_len: int | None) -> int:
    context = max_model_len or target.context
    if context is None:
        raise InputError(f"{target.label} does not state its context, so set max_model_len")
    if context > (target.context or context):
        raise InputError(f"max_model_len is {context}, but {target.label} takes {target.context}")
    return context
