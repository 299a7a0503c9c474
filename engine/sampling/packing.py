"""Settings as the kernels read them. These structures mirror csrc/sampler/call.h."""

from array import array
from collections.abc import Iterable, Sequence
from ctypes import Structure, c_double, c_float, c_int32, c_uint64, sizeof
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from engine.errors import InputError
from engine.options.sampling import SamplingParams

DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # in the order of enum Dtype
MAX_VOCAB_SIZE = 2**30  # kernels hold ids, and a little past them, in int32


class Span(Structure):
    _fields_ = (("start", c_int32), ("length", c_int32))


class RowSettings(Structure):
    _fields_ = (
        ("key", c_uint64),
        ("top_p", c_double),
        ("min_p", c_double),
        ("temperature", c_float),
        ("repetition_penalty", c_float),
        ("frequency_penalty", c_float),
        ("presence_penalty", c_float),
        ("top_k", c_int32),
        ("min_tokens", c_int32),
        ("allowed", Span),
        ("banned", Span),
        ("held_back", Span),
        ("biased", Span),
        ("first_bias", c_int32),
    )


class PackedSettings(NamedTuple):
    rows: Tensor  # the bytes of a RowSettings for each sequence
    listed_ids: Tensor
    biases: Tensor


def clamped_temperature(params: SamplingParams) -> float:
    return params.temperature and min(max(params.temperature, 1e-30), 1e30)


def held_back_ids(params: SamplingParams, end_token_ids: Sequence[int]) -> tuple[int, ...]:
    """The tokens that are masked until min_tokens are out."""
    return (*params.stop_token_ids, *(() if params.ignore_eos else end_token_ids))


def largest_setting_id(params: SamplingParams) -> tuple[int, str]:
    """The largest token id that a setting lists, or -1, and that setting's name."""
    names = ("logit_bias", "allowed_token_ids", "banned_token_ids", "stop_token_ids")
    return max((max(getattr(params, name) or (-1,)), name) for name in names)


class PackedRow:
    """One SamplingParams, packed once for every batch that it joins."""

    def __init__(self, params: SamplingParams, end_token_ids: Sequence[int] = ()) -> None:
        self.largest_id, self.has_penalty = largest_setting_id(params), params.has_penalty
        if self.largest_id[0] >= MAX_VOCAB_SIZE:
            raise past_any_vocabulary(*self.largest_id)
        bias = dict(sorted((params.logit_bias or {}).items()))
        held_back = held_back_ids(params, end_token_ids) if params.min_tokens else ()
        lists = params.allowed_token_ids or (), params.banned_token_ids, held_back, bias
        self._lengths = [len(ids) for ids in lists]
        self.listed_ids, self.biases = array("i", chain(*lists)), array("f", bias.values())
        self._settings = RowSettings(
            top_p=params.top_p,
            min_p=params.min_p,
            temperature=clamped_temperature(params),
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            top_k=min(max(params.top_k, 0), MAX_VOCAB_SIZE),
            min_tokens=min(params.min_tokens, 2**31 - 1),
        )
        self.unlisted = bytes(self._settings)

    def listed_at(self, first_id: int, first_bias: int) -> bytes:
        row = self._settings
        spans = map(Span, accumulate(self._lengths, initial=first_id), self._lengths)
        row.allowed, row.banned, row.held_back, row.biased = spans
        row.first_bias = first_bias
        return bytes(row)


def past_any_vocabulary(token_id: int, name: str) -> InputError:
    return InputError(f"{name} has token id {token_id}, which is past any vocabulary")


def pack_settings(
    rows: Sequence[PackedRow], keys: Sequence[int], device: torch.device
) -> PackedSettings:
    listed_ids, biases, placed = array("i"), array("f"), dict[PackedRow, bytes]()
    for row in rows:  # rows often share their settings, whose lists may be long
        if row.listed_ids and row not in placed:
            placed[row] = row.listed_at(len(listed_ids), len(biases))
            listed_ids += row.listed_ids
            biases += row.biases
    words = array("Q", b"".join([placed.get(row, row.unlisted) for row in rows]))
    words[:: sizeof(RowSettings) // words.itemsize] = array("Q", keys)  # a row starts with its key
    return PackedSettings(
        as_tensor(words, torch.uint8, device),
        as_tensor(listed_ids, torch.int32, device),
        as_tensor(biases, torch.float32, device),
    )


def as_tensor(
    values: "array[int] | array[float]", dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Ten times as fast as torch.tensor on a list, and it does not wait for a GPU."""
    if not values:
        return torch.empty(0, dtype=dtype, device=device)
    tensor = torch.frombuffer(values, dtype=dtype)
    # torch's pool of pinned memory keeps a buffer until its copy is done.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def as_longs(values: Iterable[int], device: torch.device) -> Tensor:
    return as_tensor(array("q", list(values)), torch.int64, device)
