"""Reads the weights of a skeleton's modules from safetensors, straight into the kernels' form."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from engine.errors import InputError
from engine.modeling.backends.cpu.matrix import Matrix, by_output, held_dtype
from engine.modeling.backends.cpu.program import Norm
from engine.modeling.backends.transformers.forward import Model
from engine.system.pages import Arena

_CHUNK_NUMBERS = 4 << 20


class _Stored(NamedTuple):
    path: Path
    key: str
    shape: list[int]

    def mapped(self) -> Tensor:
        """A view of the file. The pages that are read stay resident until it is dropped."""
        with safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_tensor(self.key)
            return tensor


class Weights:
    def __init__(self, skeleton: Model, paths: Sequence[Path], quantize: bool) -> None:
        self.arena = Arena()
        self._skeleton, self._quantize = skeleton, quantize
        self._names = {module: name for name, module in skeleton.named_modules()}
        self._stored = {}
        for path in paths:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118, it is not a dict
                    stored = _Stored(path, key, file.get_slice(key).get_shape())
                    self._stored[self._short(key)] = stored
        self.unread = {stored.key for stored in self._stored.values()}
        self.is_untied = False  # the config ties the head, and the weights do not

    def norm(self, module: Any) -> Norm:
        epsilon = module.eps if isinstance(module, torch.nn.LayerNorm) else module.variance_epsilon
        return Norm(self._find(module).mapped().clone(), self._biases(module), epsilon)

    def evened_norm(self, module: Any) -> tuple[Norm, Tensor | None]:
        """In int8, without its large gains, and the scales that the next matrix must take over.

        One huge input would leave the 63 that share its step only a few levels.
        """
        gains, shifts, epsilon = norm = self.norm(module)
        if not self._quantize:
            return norm, None
        sizes = gains.float().abs()
        scales = (sizes / sizes.median()).nan_to_num(1, posinf=1).clamp(min=1)
        return Norm(gains / scales, None if shifts is None else shifts / scales, epsilon), scales

    def matrix(
        self,
        *modules: Any,
        is_gated: bool = False,
        exact: bool = False,
        scales: Tensor | None = None,
    ) -> Matrix:
        """One module's outputs after another's, times a scale for each input.

        An exact matrix is never quantized.
        """
        shapes = [by_output(module, module.weight).shape for module in modules]
        outputs = sum(shape[0] for shape in shapes) // (1 + is_gated)
        dtype = held_dtype(*(self._find(module).mapped().dtype for module in modules))
        if self._quantize and not exact:
            dtype = torch.int8
        matrix, first = Matrix(outputs, shapes[0][1], dtype, self.arena, is_gated), 0
        for module, shape in zip(modules, shapes, strict=True):
            biases = self._biases(module)
            for part, rows in self._chunks(module):
                rows = rows if scales is None else rows * scales
                matrix.fill(first + part.start, rows, None if biases is None else biases[part])
            first += shape[0]
        return matrix

    def embedding_and_head(self, head_scales: Tensor | None = None) -> tuple[Matrix, Matrix]:
        """As in Transformers, a tied pair may be stored under either name, or apart after all."""
        pair = [self._skeleton.get_input_embeddings(), self._skeleton.get_output_embeddings()]
        if pair[0].weight is pair[1].weight:
            stored = [m for m in pair if self._short(f"{self._names[m]}.weight") in self._stored]
            chunks = zip(*map(self._chunks, stored), strict=True)
            if len(stored) < 2 or all(torch.equal(a, b) for (_, a), (_, b) in chunks):
                pair = [(stored or pair)[0]] * 2
            self.is_untied = pair[0] is not pair[1]
        embedding = self.matrix(pair[0])
        is_shared = pair[0] is pair[1] and head_scales is None
        return embedding, embedding if is_shared else self.matrix(pair[1], scales=head_scales)

    def _chunks(self, module: Any) -> Iterator[tuple[slice, Tensor]]:
        outputs, inputs = by_output(module, module.weight).shape
        count = max(1, _CHUNK_NUMBERS // inputs)
        for start in range(0, outputs, count):
            part = slice(start, start + count)
            yield part, by_output(module, self._find(module).mapped())[part]

    def _biases(self, module: Any) -> Tensor | None:
        has_biases = getattr(module, "bias", None) is not None
        return self._find(module, "bias").mapped().clone() if has_biases else None

    def _find(self, module: Any, parameter: str = "weight") -> _Stored:
        name = f"{self._names[module]}.{parameter}"
        stored = self._stored.get(self._short(name))
        if stored is None or stored.shape != list(getattr(module, parameter).shape):
            raise InputError(f"its weights have no {name} that fits its config.json")
        self.unread.discard(stored.key)
        return stored

    def _short(self, name: str) -> str:
        """A checkpoint of the model without its head leaves out this prefix."""
        return name.removeprefix(f"{self._skeleton.base_model_prefix}.")
