"""The structures of csrc/model/cpu/step.h, which says what each field means."""

import ctypes
from ctypes import POINTER, Structure, c_float, c_int64, c_void_p, sizeof
from enum import IntEnum
from typing import Any

import torch

from engine.errors import InputError
from engine.modeling.forward_batch import BLOCK_SIZE
from engine.system.native import UnavailableError, cpu_library

FORMATS = (torch.float32, torch.float16, torch.bfloat16, torch.int8)
_PAIRED_BFLOAT16 = len(FORMATS)
# ggml's types in the order of their formats, each with the bits that a weight takes in a panel.
GGML_BITS = {"Q4_0": 4.5, "Q4_1": 5, "Q5_0": 5.5, "Q5_1": 6, "Q8_0": 8.5, "Q4_K": 4.625}
GGML_BITS |= {"Q5_K": 5.625, "Q6_K": 6.5625, "IQ4_NL": 4.5, "IQ4_XS": 4.3125, "MXFP4": 4.25}
Format = torch.dtype | str  # one of FORMATS, or one of those

Kind = IntEnum(
    "Kind",
    "EMBED SELECT NORM ANGLES ROTATE MULTIPLY LINEAR EXPERTS ATTEND CONVOLVE DELTA_RULE",
    start=0,
)
ACTIVATIONS = (None, "gelu_tanh", "silu", "sigmoid", "swiglu", "geglu", "clamped_swiglu")


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class View(Structure):
    _fields_ = _fields((c_int64, "buffer column width stride"))


class Matrix(Structure):
    _fields_ = _fields(
        (c_void_p, "panels"),
        (c_int64, "format outputs inputs is_gated"),
        (c_void_p, "rest column_order"),
    )


class Source(Structure):
    _fields_ = _fields(
        (c_void_p, "data bias"), (c_int64, "format rows row_stride column_stride first")
    )


class Step(Structure):
    _fields_ = _fields(
        (c_int64, "kind is_selected"),
        (View, "source out keys values gates"),
        (c_int64, "adds"),
        (POINTER(Matrix), "matrices"),
        (c_void_p, "factors shifts"),
        (c_int64, "activation by_position size renormalizes kv_heads window"),
        (c_int64, "cache_offset ring_offset"),
        (c_float, "scale softcap epsilon growth"),
    )


class Blocks(Structure):
    _fields_ = _fields((c_void_p, "slot_mapping table_starts first"), (c_int64, "stride"))


class RecurrentState(Structure):
    _fields_ = _fields(
        (c_void_p, "spans matrices rings"), (c_int64, "slot_stride ring_rows ring_width")
    )


class Pass(Structure):
    _fields_ = _fields(
        (c_int64, "tokens logit_count chunks"),
        (c_void_p, "token_ids positions query_starts logit_indices block_tables"),
        (Blocks, "blocks window_blocks"),
        (c_int64, "cache_format"),
        (RecurrentState, "state"),
        (c_void_p, "buffers"),
        (c_int64, "may_use_vnni"),
    )


def kernels() -> ctypes.CDLL:
    """Raises UnavailableError if the library is missing or stale."""
    functions = cpu_library().functions
    layout = getattr(functions, "tokenrace_model_layout", lambda: None)()
    if layout != BLOCK_SIZE << 24 | sizeof(Step) << 14 | sizeof(Pass) << 6 | sizeof(Source):
        raise UnavailableError("the native kernels are out of date; `pip install .` rebuilds them")
    functions.tokenrace_matrix_bytes.restype = c_int64
    return functions


def matrix_format(encoding: Format) -> int:
    if isinstance(encoding, str):
        return _PAIRED_BFLOAT16 + 1 + [*GGML_BITS].index(encoding)
    is_paired = encoding == torch.bfloat16 and cpu_library().instruction_set == "amx"
    return _PAIRED_BFLOAT16 if is_paired else FORMATS.index(encoding)


def why_unusable(device: torch.device) -> InputError | None:
    if device.type != "cpu":
        return InputError(f"the native kernels run on a CPU, and device is {device}")
    try:
        kernels()
    except UnavailableError as error:
        return error
    return None
