"""Every backend, made to take the CPU tensors that the contract's tests are written with."""

import copy

import pytest
import torch

from engine.sampling import cuda, reference
from engine.sampling.output import SamplerOutput
from engine.sampling.packing import PackedSettings
from engine.system import native
from tests import emulator

EMULATED = [
    pytest.param(f"emulator-{order}", marks=() if order == "random" else pytest.mark.exhaustive)
    for order in emulator.ORDERS
]
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
NATIVE = [*native.BUILDS, *EMULATED, GPU]
HUNDREDS = 600  # the rows of a call whose every token is held to the reference's


def use(name, monkeypatch):
    """Yields the `backend` argument that now runs this one."""
    if name == "reference":
        yield name
    elif name in native.INSTRUCTION_SETS:
        if name not in native.supported_instruction_sets():
            pytest.skip(f"this processor does not run {name}")
        monkeypatch.setenv(native.OVERRIDE, name)
        native.cpu_library.cache_clear()
        assert native.cpu_library().instruction_set == name
        yield "cpu"
        native.cpu_library.cache_clear()
    else:
        if name == "gpu":
            monkeypatch.setattr(cuda, "is_gpu", lambda device: True)
            monkeypatch.setattr(cuda, "sample_rows", on_device(cuda.sample_rows, "cuda"))
            gpu, stream, kernel_on = torch.device("cuda", 0), cuda.current_stream, cuda.kernel_on
            monkeypatch.setattr(cuda, "current_stream", lambda _: stream(gpu))
            monkeypatch.setattr(cuda, "kernel_on", lambda _: kernel_on(gpu))
        else:
            emulator.install(monkeypatch, name.removeprefix("emulator-"))
        assert cuda.why_unusable(torch.device("cpu")) is None
        monkeypatch.setattr(cuda, "sample_rows", held_to_the_reference(cuda.sample_rows))
        yield "cuda"


def held_to_the_reference(sample_rows):
    def checked(logits, batch, positions, bitmask, out):
        sample_rows(logits, batch, positions, bitmask, out)
        if len(batch) <= HUNDREDS:
            expected = SamplerOutput(*map(torch.empty_like, out))
            reference.sample_rows(logits, batch, positions, bitmask, expected)
            assert [each.tolist() for each in out] == [each.tolist() for each in expected]

    return checked


def on_device(sample_rows, device):
    """Runs on copies that keep each tensor's strides and alignment."""

    def move(value):
        if isinstance(value, PackedSettings):
            return PackedSettings(*map(move, value))
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.new_empty(0).set_(value.untyped_storage()).to(device, copy=True)
        return storage.as_strided(value.shape, value.stride(), value.storage_offset())

    def moved(logits, batch, positions, bitmask, out):
        there, out_there = copy.copy(batch), SamplerOutput(*map(move, out))
        vars(there).update({name: move(value) for name, value in vars(batch).items()})
        there.device, there.scratch = out_there.status.device, []
        sample_rows(move(logits), there, move(positions), move(bitmask), out_there)
        for ours, theirs in zip(out, out_there, strict=True):
            ours.copy_(theirs)

    return moved
