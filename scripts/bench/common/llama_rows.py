"""Builds llama_rows.cpp, the native loop that applies llama.cpp's sampler to each row."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path


def compile_row_loop() -> ctypes.CDLL:
    """Filling the token array from NumPy would take three strided passes, and flatter us."""
    source = Path(__file__).with_suffix(".cpp")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "llama_rows.so")
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))
