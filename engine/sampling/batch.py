"""The settings and histories of the rows that are sampled together."""

import copy
import secrets
from array import array
from collections.abc import Iterable, Sequence
from typing import Self

import torch
from torch import Tensor

from engine.errors import InputError
from engine.options.sampling import SamplingParams
from engine.sampling.packing import (
    MAX_VOCAB_SIZE,
    PackedRow,
    PackedSettings,
    as_longs,
    as_tensor,
    pack_settings,
    past_any_vocabulary,
)

Histories = Sequence[Sequence[int] | Tensor | None] | Tensor

GPU_HISTORY_ROOM = 32_768  # a CUDA graph needs the history to grow where it lies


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
        *,
        _history_room: int = GPU_HISTORY_ROOM,
        _packed: Sequence[PackedRow] = (),
    ) -> None:
        self.params = tuple(params_per_row)
        self.device = torch.empty(0, device=device).device  # resolves "cuda" to "cuda:0"
        self.keys = [secrets.randbits(64) if p.seed is None else p.seed for p in self.params]
        self._rows = len(self.params)

        # `sample` holds this against the vocabulary, which is not known yet.
        self.largest_id = (-1, "")
        self.end_token_ids = self._checked(end_token_ids, "end_token_ids")
        if not _packed:
            distinct = {id(params): params for params in self.params}
            once = {key: PackedRow(params, self.end_token_ids) for key, params in distinct.items()}
            _packed = [once[id(params)] for params in self.params]
            copies = {key: params.clone() for key, params in distinct.items()}
            self.params = tuple(copies[id(each)] for each in self.params)  # which nobody changes
        self.largest_id = max([self.largest_id, *[row.largest_id for row in _packed]])
        prompts = self._checked_rows(prompt_ids, "prompt_ids")
        outputs = self._checked_rows(output_ids, "output_ids")

        self.packed = pack_settings(_packed, self.keys, self.device)
        self.prompt_lengths = as_longs(map(len, prompts), self.device)
        self.output_lengths = as_longs(map(len, outputs), self.device)

        # int32 [sequences, capacity]: prompt, then output. Only penalties read it.
        self.keeps_history = any(row.has_penalty for row in _packed)
        kept = [p + o for p, o in zip(prompts, outputs, strict=True)] if self.keeps_history else []
        self._longest = max(map(len, kept), default=0)
        flat = array("i")
        for ids in kept:
            flat += ids + array("i", [0]) * (self._longest - len(ids))
        self.history = as_tensor(flat, torch.int32, self.device).view(len(self), self._longest)
        if self.keeps_history and self.device.type != "cpu":
            self.history = torch.nn.functional.pad(self.history, (0, _history_room))

        self.sequences: Tensor | None = None  # each row's, if not its own: see `select`
        self.drafted: Tensor | None = None  # a token that wins its row if it is a candidate, or -1
        self.candidate_window = 0

        # What the CUDA backend remembers.
        self.scratch: list[Tensor] = []  # the largest last; selections share it
        self.last_drawn: Tensor | None = None
        self.is_captured = False

    def __len__(self) -> int:
        return self._rows

    def append(self, token_ids: Tensor | Sequence[int]) -> None:
        """Adds one token to each row's output, which also advances its position.

        The ids that the CUDA backend has just drawn stay on the device, where it checks them.
        """
        if not isinstance(token_ids, Tensor) or token_ids is not self.last_drawn:
            ids = self._checked(token_ids, "token_ids")
            if len(ids) != len(self):
                raise InputError(f"append takes an id for each of {len(self)} rows, not {len(ids)}")
            token_ids = as_tensor(ids, torch.int32, self.device)
        self.append_legal(token_ids)

    def append_legal(self, token_ids: Tensor) -> None:
        if self.keeps_history:
            self._make_room()
            # A replayed graph cannot make room. The kernel fails a row that has run out of it.
            ends = (self.prompt_lengths + self.output_lengths).clamp_(max=self.history.shape[1] - 1)
            self.history.scatter_(1, ends[:, None], token_ids.int()[:, None])
        self.output_lengths += 1

    def select(self, sequences: Tensor, output_lengths: Tensor) -> Self:
        """Rows that share these sequences' settings and histories, each up to its own length."""
        rows = copy.copy(self)
        rows.sequences, rows.output_lengths, rows._rows = sequences, output_lengths, len(sequences)
        return rows

    def part(self, which: slice) -> Self:
        own = self.sequences
        sequences = torch.arange(len(self), device=self.device) if own is None else own
        rows = self.select(sequences[which], self.output_lengths[which])
        rows.drafted = None if self.drafted is None else self.drafted[which]
        return rows

    def on_host(self) -> Self:
        """A copy for the CPU kernel. It is whole once the device has been waited for."""
        rows = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(rows, name, value.to("cpu", non_blocking=True))
        rows.packed = PackedSettings(*(each.to("cpu", non_blocking=True) for each in self.packed))
        rows.device = torch.device("cpu")
        return rows

    def _make_room(self) -> None:
        if self._longest == self.history.shape[1]:
            if self.is_captured:
                raise InputError("the history is full, and cannot move while a CUDA graph reads it")
            self.history = torch.nn.functional.pad(self.history, (0, self._longest + 64))
        self._longest += 1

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
            raise past_any_vocabulary(token_id, name)
        self.largest_id = max(self.largest_id, (token_id, name))
