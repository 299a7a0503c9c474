"""The part of triton.language that our kernels use, in NumPy. Anything else fails to run.

Triton's own interpreter takes many times as long, has no bfloat16 products, and sums a product in
an order that changes with the tile.
"""

import builtins
import operator
from typing import NamedTuple

import numpy as np
import torch

int1, int32, int64 = torch.bool, torch.int32, torch.int64
float16, bfloat16, float32, float64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
# In order of promotion. A 16-bit float is held as the float32 of the same value.
HELD = {int1: np.bool_, int32: np.int32, int64: np.int64, float16: np.float32}
HELD |= {bfloat16: np.float32, float32: np.float32, float64: np.float64}
RANKS = {dtype: rank for rank, dtype in enumerate(HELD)}
LITERALS = {bool: int1, int: int32, float: float32}
static_range = builtins.range


class Memory(NamedTuple):
    """A pointer's type. It may reach all of its tensor's storage, and nothing else."""

    element_ty: torch.dtype
    numbers: np.ndarray  # bfloat16 as its bits


class Tile:
    __slots__ = ("data", "dtype")

    def __init__(self, data, dtype):
        self.data, self.dtype = data, dtype

    def to(self, dtype):
        return self if dtype is self.dtype else Tile(_converted(self.data, dtype), dtype)

    def __getitem__(self, index):
        return Tile(self.data[index], self.dtype)

    def __bool__(self):
        assert np.ndim(self.data) == 0, "only a scalar can choose a branch"
        return bool(self.data)

    def __index__(self):
        return int(self.data)

    def __neg__(self):
        return Tile(-self.data, self.dtype)


def _converted(data, dtype):
    data = np.asarray(data, np.float16 if dtype is float16 else None).astype(HELD[dtype])
    if dtype is not bfloat16:
        return data
    bits = data.view(np.uint32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16
    return np.where(np.isnan(data), data, np.asarray(nearest).view(np.float32))


def _tile(x):
    return x if type(x) is Tile else Tile(HELD[LITERALS[type(x)]](x), LITERALS[type(x)])


def _promoted(*values):
    """A literal takes the tiles' type, unless it is a float among integers."""
    dtypes = [x.dtype for x in values if type(x) is Tile] or [_tile(values[0]).dtype]
    dtype = builtins.max(dtypes, key=RANKS.get)
    if not dtype.is_floating_point and float in map(type, values):
        dtype = float32
    return dtype, [_tile(x).to(dtype).data for x in values]


def _elementwise(function, result=None):
    def apply(*values):
        dtype, numbers = _promoted(*values)
        assert result or dtype not in (float16, bfloat16), "arithmetic is in float32"
        return Tile(function(*numbers), result or dtype)

    return apply


def _add(a, b, plain=_elementwise(np.add)):  # noqa: B008
    if type(a) is Tile and type(a.dtype) is Memory:
        return Tile(a.data + _tile(b).data, a.dtype)
    return plain(a, b)


def _of_naturals(function):
    def checked(a, b):
        assert np.min(a) >= 0, "a GPU rounds a negative quotient toward 0"
        return function(a, b)

    return _elementwise(checked)


def _divide(a, b):
    return Tile(_tile(a).to(float32).data / _tile(b).to(float32).data, float32)


_OPERATORS = {"add": _add, "truediv": _divide}
_OPERATORS |= {"floordiv": _of_naturals(np.floor_divide), "mod": _of_naturals(np.mod)}
for _name, _function in {"sub": np.subtract, "mul": np.multiply, "and": np.bitwise_and}.items():
    _OPERATORS[_name] = _elementwise(_function)
for _name, _function in _OPERATORS.items():
    setattr(Tile, f"__{_name}__", _function)
    setattr(Tile, f"__r{_name}__", lambda a, b, function=_function: function(b, a))
for _name in ("lt", "le", "gt", "ge", "eq"):
    setattr(Tile, f"__{_name}__", _elementwise(getattr(operator, _name), int1))

exp, exp2, log, cos, sin = map(_elementwise, (np.exp, np.exp2, np.log, np.cos, np.sin))
maximum, minimum = _elementwise(np.fmax), _elementwise(np.fmin)  # a NaN loses, as on a GPU
rsqrt, sigmoid = (
    _elementwise(lambda x: 1 / np.sqrt(x)),
    _elementwise(lambda x: 1 / (1 + np.exp(-x))),
)
fma = _elementwise(lambda a, b, c: np.float32(np.float64(a) * b + c))


def _reduction(function):
    return lambda x, axis=None, keep_dims=False: Tile(
        function.reduce(x.data, axis, x.data.dtype, keepdims=keep_dims), x.dtype
    )


max, min, sum = map(_reduction, (np.fmax, np.fmin, np.add))


def cumsum(x, axis):
    return Tile(np.cumsum(x.data, axis, x.data.dtype), x.dtype)


def range(*bounds, loop_unroll_factor=1):
    return map(_tile, builtins.range(*bounds))


def arange(start, end):
    assert (end - start).bit_count() == 1, "a tile's sides are powers of two"
    return Tile(np.arange(start, end, dtype=np.int32), int32)


def full(shape, value, dtype):
    return Tile(np.full(shape, value, HELD[dtype]), dtype)


def zeros(shape, dtype):
    return full(shape, 0, dtype)


def cast(x, dtype):
    return _tile(x).to(dtype)


def cdiv(a, b):
    return (a + b - 1) // b


def trans(x):
    return Tile(x.data.T, x.dtype)


def where(condition, a, b):
    dtype, numbers = _promoted(a, b)
    return Tile(np.where(condition.data, *numbers), dtype)


def dot(a, b, total=None, input_precision=None):
    """One sum in order, as a GPU's matrix instructions make it."""
    assert a.dtype is b.dtype and input_precision == "ieee"
    terms = np.multiply(a.data.T[:, :, None], np.ascontiguousarray(b.data)[:, None, :], order="C")
    terms[0] += 0 if total is None else total.data
    return Tile(np.add.reduce(terms, 0), float32)


def _places(pointers, mask, *others):
    places, mask, *others = np.broadcast_arrays(pointers.data, _tile(mask).data, *others)
    used = places[mask]
    if used.size and not 0 <= used.min() <= used.max() < len(pointers.dtype.numbers):
        raise RuntimeError("an illegal memory access was encountered")
    return used, mask, *others


def load(pointers, mask=True, other=None):
    (dtype, numbers), (used, mask) = pointers.dtype, _places(pointers, mask)
    undefined = np.nan if dtype.is_floating_point else -(2**30)
    data = np.full(mask.shape, undefined if other is None else other, HELD[dtype])
    found = numbers[used]
    data[mask] = (found.astype(np.uint32) << 16).view(np.float32) if dtype is bfloat16 else found
    return Tile(data, dtype)


def store(pointers, values, mask=True):
    dtype, numbers = pointers.dtype
    used, mask, data = _places(pointers, mask, _tile(values).to(dtype).data)
    numbers[used] = data[mask].view(np.uint32) >> 16 if dtype is bfloat16 else data[mask]
