"""The Triton kernels run a model only once they have passed check.py on this GPU.

An illegal address ends a process's use of the GPU, so a child process runs the check. Its verdict
is kept for later processes.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import torch

from engine.console import say
from engine.errors import warn
from engine.modeling.backends.base import LoadConfig
from engine.modeling.backends.cuda.distinct import distinct_layers, with_plain_scale
from engine.modeling.cache_spec import CacheSize, CacheSpec
from engine.modeling.graph import Graph
from engine.modeling.kv_cache import TorchKVCache
from engine.system.cache import cache_file, read_cached, write_cached

CHILD = "engine.modeling.backends.cuda.check"
TEXT_TOKENS = 600  # enough for three of attention's splits
PATIENCE_SECONDS = 900


def why_untrusted(graph: Graph, load: LoadConfig, dtype: torch.dtype, context: int) -> str | None:
    """Why the `cuda` backend must not run this model."""
    cut, shapes = distinct_layers(graph)
    how = dtype, load.step_size, min(context, TEXT_TOKENS)
    return _fault(load.device, ("model", cut, *how), (shapes, how))


def kv_cache_on(
    spec: CacheSpec,
    size: CacheSize,
    dtype: torch.dtype,
    device: torch.device,
    arithmetic: torch.dtype | None = None,
) -> TorchKVCache:
    """For the other backends, which use our attention on a GPU."""
    if device.type == "cuda":
        job = (
            "attention",
            list(dict.fromkeys(map(with_plain_scale, spec.layers))),
            dtype,
            TEXT_TOKENS,
        )
        if fault := _fault(device, job, job):
            warn(f"using slow attention, a sequence at a time: {fault}")
        else:
            from engine.modeling.backends.cuda.kv_cache import TritonKVCache

            return TritonKVCache(spec, size, dtype, device).compiled()
    return TorchKVCache(spec, size, dtype, device, arithmetic)


def _fault(device: torch.device, job: tuple[object, ...], facts: object) -> str | None:
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        return f"Triton needs sm_80 or later, and {gpu.name} is sm_{gpu.major}{gpu.minor}"
    try:
        import triton
    except ImportError:
        return "Triton is not installed"
    sources = [each.read_bytes() for each in sorted(Path(__file__).parents[2].rglob("*.py"))]
    path = cache_file("check", gpu.name, triton.__version__, torch.__version__, sources, facts)
    if (verdict := read_cached(path)) is None:
        say(f"compiling and checking the kernels for {gpu.name}, once for this model's shape")
        try:
            verdict = run_child(pickle.dumps((device, *job)))
        except (OSError, subprocess.SubprocessError) as error:  # it may not last, so try again
            lines = (getattr(error, "stderr", None) or b"").decode(errors="replace").splitlines()
            return f"the kernels' check did not finish: {lines[-1] if lines else error}"
        write_cached(path, verdict)
    fault = verdict.decode()
    return (
        f"the kernels failed their check: {fault} (delete {path} to try again)" if fault else None
    )


def run_child(job: bytes) -> bytes:
    """What went wrong, or nothing. The child finds its modules where this process does."""
    path = os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[4])])
    # Some containers make torch's float32 products inexact, and those are the check's yardstick.
    variables = {"PYTHONPATH": path, "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}
    child = subprocess.run(
        [sys.executable, "-P", "-m", CHILD],
        input=job,
        capture_output=True,
        check=True,
        timeout=PATIENCE_SECONDS,
        env=os.environ | variables,
    )
    return child.stdout.splitlines()[-1]
