"""The settings and histories of the rows that are sampled together."""

import secrets
from array import array
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from engine.errors import InputError
from engine.options.sampling import SamplingParams
from engine.sampling.packing import MAX_VOCAB_SIZE, as_tensor, pack_settings

Histories = Sequence[Sequence[int] | Tensor | None] | Tensor


def largest_setting_id(params: SamplingParams) -> tuple[int, str]:
    """The largest token id that a setting lists, or -1, and that setting's name."""
    names = ("logit_bias", "allowed_token_ids", "banned_token_ids", "stop_token_ids")
    return max((max(getattr(params, name) or (-1,)), name) for name in names)


class SamplingBatch:
    """A SamplingParams and a history for each row. A row with no seed gets a random key here.

    Only the constructor and `append` are public. Kernels index memory by what is stored here.
    """

    def __init__(
        self,
        params_per_row: Iterable[SamplingParams],
        prompt_ids: Histories | None = None,
        output_ids: Histories | None = None,
        end_token_ids: Iterable[int] = (),
        device: str | torch.device = "cpu",
    ) -> None:
        self.params = tuple(params_per_row)
        self.device = torch.empty(0, device=device).device  # resolves "cuda" to "cuda:0"
        self.keys = [secrets.randbits(64) if p.seed is None else p.seed for p in self.params]

        # `sample` holds this against the vocabulary, which is not known yet.
        self.largest_id = (-1, "")
        for params in {id(params): params for params in self.params}.values():
            self._note_id(*largest_setting_id(params))
        self.end_token_ids = self._checked(end_token_ids, "end_token_ids")
        prompts = self._checked_rows(prompt_ids, "prompt_ids")
        outputs = self._checked_rows(output_ids, "output_ids")

        self.packed = pack_settings(self.params, self.keys, self.end_token_ids, self.device)
        self.prompt_lengths = as_tensor(array("q", map(len, prompts)), torch.int64, self.device)
        self.output_lengths = as_tensor(array("q", map(len, outputs)), torch.int64, self.device)

        # int32 [rows, capacity]: prompt, then output. Only penalties read it.
        self._keeps_history = any(params.has_penalty for params in self.params)
        kept = [p + o for p, o in zip(prompts, outputs, strict=True)] if self._keeps_history else []
        self._longest = max(map(len, kept), default=0)
        flat = array("i")
        for ids in kept:
            flat += ids + array("i", [0]) * (self._longest - len(ids))
        self.history = as_tensor(flat, torch.int32, self.device).view(len(self), self._longest)

    def __len__(self) -> int:
        return len(self.params)

    def append(self, token_ids: Tensor | Sequence[int]) -> None:
        """Adds one token to each row's output, which also advances its position."""
        ids = self._checked(token_ids, "token_ids")
        if len(ids) != len(self):
            raise InputError(f"append takes an id for each of {len(self)} rows, not {len(ids)}")
        if self._keeps_history:
            if self._longest == self.history.shape[1]:
                self.history = torch.nn.functional.pad(self.history, (0, self._longest + 64))
            ends = self.prompt_lengths + self.output_lengths
            new = as_tensor(ids, torch.int32, self.device)
            self.history.scatter_(1, ends[:, None], new[:, None])
            self._longest += 1
        self.output_lengths += 1

    def _checked_rows(self, rows: Histories | None, name: str) -> list["array[int]"]:
        if rows is None:
            return [array("i")] * len(self)
        if len(rows) != len(self):
            raise InputError(f"{name} has {len(rows)} rows, but there are {len(self)} settings")
        return [self._checked(() if ids is None else ids, name) for ids in rows]

    def _checked(self, ids: Iterable[int] | Tensor, name: str) -> "array[int]":
        try:
            listed = ids.tolist() if isinstance(ids, Tensor) else list(ids)
            if min(listed, default=0) < 0:
                raise InputError(f"{name} has the negative token id {min(listed)}")
            self._note_id(max(listed, default=-1), name)
            return array("i", listed)
        except TypeError:
            raise InputError(f"{name} must hold whole numbers, in a flat list a row") from None

    def _note_id(self, token_id: int, name: str) -> None:
        if token_id >= MAX_VOCAB_SIZE:
            raise InputError(f"{name} has token id {token_id}, which is past any vocabulary")
        self.largest_id = max(self.largest_id, (token_id, name))
