"""Loading and launching, against a stand-in for the driver."""

import ctypes
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests import fake_gpu
from tests.fake_gpu.tensors import GPU

nvrtc = pytest.importorskip("engine.system.nvrtc")
RESULTS = nvrtc.driver.CUresult


@pytest.fixture
def driver(monkeypatch):
    stand_in = mock.Mock()
    for name in ("cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute", "cuLaunchKernel"):
        getattr(stand_in, name).return_value = (RESULTS.CUDA_SUCCESS, name)
    monkeypatch.setattr(nvrtc, "driver", stand_in)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    with fake_gpu.installed() as stand_in.gpu:
        yield stand_in


@pytest.fixture
def load(driver, tmp_path):
    (tmp_path / "size.h").write_text("constexpr int kSize = 1;")
    source = '#include "size.h"\nextern "C" __global__ void fill(int* x) { *x = kSize; }'
    (tmp_path / "fill.cu").write_text(source)
    return lambda: nvrtc.Kernel(GPU, tmp_path, "fill.cu", "fill", [])


def test_a_kernel_is_compiled_again_only_for_other_sources_or_another_chip(
    driver, load, tmp_path, monkeypatch
):
    monkeypatch.setattr(nvrtc, "compile_for", compiler := mock.Mock(wraps=nvrtc.compile_for))
    load(), load()
    (tmp_path / "size.h").write_text("constexpr int kSize = 2;")
    load()
    driver.gpu.properties = SimpleNamespace(**vars(fake_gpu.H100) | {"major": 7, "minor": 5})
    load()
    assert [call.args[0] for call in compiler.call_args_list] == [90, 90, 75]
    first, again, changed, _ = (call.args[0] for call in driver.cuModuleLoadData.call_args_list)
    assert first == again != changed and first.startswith(b"\x7fELF")


def test_a_cache_that_cannot_be_written_costs_only_time(load, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "size.h"))
    assert load().processors == 132


def test_the_driver_gets_the_arguments_address_and_its_refusal_is_raised(driver, load):
    def launch(function, *numbers):
        *shape, arguments, _ = numbers
        assert shape == [3, 2, 1, 64, 1, 1, 100, 77]
        assert ctypes.string_at(ctypes.c_void_p.from_address(arguments).value, 3) == b"a\0b"
        return (RESULTS.CUDA_ERROR_INVALID_VALUE,)

    driver.cuLaunchKernel = launch
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
        load().launch((3, 2), 64, 100, 77, b"a\0b")


def test_a_source_that_does_not_compile_gives_the_compilers_line(load, tmp_path):
    (tmp_path / "size.h").write_text('static_assert(false, "out of date");')
    with pytest.raises(RuntimeError, match=r"size\.h.*out of date"):
        load()
