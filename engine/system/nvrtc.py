"""Compiles a CUDA kernel at its first use, and launches it through the driver.

torch's GPU builds bring both NVRTC and these bindings, so no CUDA toolkit is needed.
"""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

from engine.system.cache import cache_file, read_cached, write_cached


def compile_for(chip: int, root: Path, source: str, options: Sequence[str]) -> tuple[bytes, str]:
    """The kernel for sm_`chip`, and the compiler's log. A chip that is too new gets PTX."""
    known = max(
        (each for each in _value(nvrtc.nvrtcGetSupportedArchs()) if each <= chip), default=0
    )
    target = f"compute_{known}" if 0 < known < chip else f"sm_{chip}"
    flags = [each.encode() for each in (f"-arch={target}", f"-I{root}", *options)]
    text = (root / source).read_bytes()
    program = _value(nvrtc.nvrtcCreateProgram(text, source.encode(), 0, [], []))
    try:
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _text_of(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failure:
            raise RuntimeError(next((x for x in log.splitlines() if "error" in x), failure.name))
        return _text_of(program, "CUBIN" if target.startswith("sm") else "PTX"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """A function of one argument, on one device. It raises RuntimeError with CUDA's cause."""

    def __init__(
        self, device: torch.device, root: Path, source: str, name: str, options: Sequence[str]
    ) -> None:
        properties: Any = torch.cuda.get_device_properties(device)
        self.processors: int = properties.multi_processor_count
        self.most_shared_bytes: int = properties.shared_memory_per_block_optin
        chip = 10 * properties.major + properties.minor
        sources = [each.read_bytes() for each in sorted(root.rglob("*.*"))]
        path = cache_file(name, chip, nvrtc.nvrtcVersion(), options, sources)
        if (image := read_cached(path)) is None:
            write_cached(path, image := compile_for(chip, root, source, options)[0])

        with torch.cuda.device(device):
            torch.cuda.synchronize()  # makes the device's context this thread's
            module = _value(driver.cuModuleLoadData(image))
            self._function = _value(driver.cuModuleGetFunction(module, name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _value(driver.cuFuncSetAttribute(self._function, limit, self.most_shared_bytes))

    def launch(
        self, grid: tuple[int, int], threads: int, shared_bytes: int, stream: int, argument: bytes
    ) -> None:
        """Queues it on the current device, and does not wait."""
        arguments = ctypes.c_char_p(argument)
        shape = *grid, 1, threads, 1, 1, shared_bytes
        _value(
            driver.cuLaunchKernel(self._function, *shape, stream, ctypes.addressof(arguments), 0)
        )


def _value(result: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then any value."""
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[-1]


def _text_of(program: Any, kind: str) -> bytes:
    text = bytearray(_value(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
    _value(getattr(nvrtc, f"nvrtcGet{kind}")(program, text))
    return bytes(text)
