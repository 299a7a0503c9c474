"""Settings as the kernels read them. These structures mirror csrc/sampler/call.h."""

from array import array
from collections.abc import Iterable, Sequence
from ctypes import Structure, c_double, c_float, c_int32, c_uint64
from typing import NamedTuple

import torch
from torch import Tensor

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


def pack_settings(
    params_per_row: Sequence[SamplingParams],
    keys: Sequence[int],
    end_token_ids: Sequence[int],
    device: torch.device,
) -> PackedSettings:
    listed_ids, biases = array("i"), array("f")

    def span(ids: Sequence[int]) -> Span:
        listed_ids.extend(ids)
        return Span(len(listed_ids) - len(ids), len(ids))

    def pack(params: SamplingParams) -> RowSettings:
        bias = dict(sorted((params.logit_bias or {}).items()))
        biases.extend(bias.values())
        return RowSettings(
            top_p=params.top_p,
            min_p=params.min_p,
            temperature=clamped_temperature(params),
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            top_k=min(max(params.top_k, 0), MAX_VOCAB_SIZE),
            min_tokens=min(params.min_tokens, 2**31 - 1),
            allowed=span(params.allowed_token_ids or ()),
            banned=span(params.banned_token_ids),
            held_back=span(held_back_ids(params, end_token_ids) if params.min_tokens else ()),
            biased=span(list(bias)),
            first_bias=len(biases) - len(bias),
        )

    # Rows often share one SamplingParams, and its lists may be as long as the vocabulary.
    distinct = {id(params): params for params in params_per_row}
    packed = {identity: pack(params) for identity, params in distinct.items()}
    rows = array("B")
    for params, key in zip(params_per_row, keys, strict=True):
        row = packed[id(params)]
        row.key = key
        rows.frombytes(bytes(row))
    return PackedSettings(
        as_tensor(rows, torch.uint8, device),
        as_tensor(listed_ids, torch.int32, device),
        as_tensor(biases, torch.float32, device),
    )


def as_tensor(
    values: "array[int] | array[float]", dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Ten times as fast as torch.tensor on a list, and it does not wait for a GPU."""
    if not values:
        return torch.empty(0, dtype=dtype, device=device)
    return torch.frombuffer(values, dtype=dtype).to(device, non_blocking=True)


def as_longs(values: Iterable[int], device: torch.device) -> Tensor:
    return as_tensor(array("q", values), torch.int64, device)
