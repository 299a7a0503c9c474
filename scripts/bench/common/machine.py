"""What a benchmark's first line says of the machine."""

import importlib.util
import platform
import re
from pathlib import Path

import torch
import transformers

from engine.system.native import cpu_library


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else platform.machine()}, {cpu_library().instruction_set}"


def software() -> str:
    return f"torch {torch.__version__}; Transformers {transformers.__version__}; {_llama()}"


def _llama() -> str:
    """The version, and the features of its CPU kernels, which show that the build is native."""
    if not importlib.util.find_spec("llama_cpp"):
        return "llama.cpp is left out: `scripts/setup bench` installs it"
    import llama_cpp

    features = re.findall(r"(\w+) = 1", llama_cpp.llama_print_system_info().decode())
    return f"llama.cpp from llama-cpp-python {llama_cpp.__version__} ({' '.join(features)})"
