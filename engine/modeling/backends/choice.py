"""Which backend runs a model. Nothing outside this folder asks."""

from collections.abc import Mapping
from typing import Any

from engine.errors import InputError, warn
from engine.modeling.architectures import graph_of
from engine.modeling.backends.base import Backend, LoadConfig
from engine.modeling.backends.cpu.abi import why_unusable
from engine.modeling.backends.cpu.backend import CpuBackend
from engine.modeling.backends.cuda.first_use import kv_cache_on, why_untrusted
from engine.modeling.backends.reference import ReferenceBackend
from engine.system.native import UnavailableError


def why_no_quantization(load: LoadConfig) -> InputError | None:
    if load.backend == "reference":
        return InputError("quantizing needs the native kernels, and model_backend is reference")
    return why_unusable(load.device)


def check_backend(load: LoadConfig, label: str) -> None:
    """What can be said before the config is read."""
    if load.quantization and (cause := why_no_quantization(load)):
        raise InputError(f"cannot quantize {label}: {cause}")
    cause = why_unusable(load.device)
    if cause and load.backend == "cpu":
        raise InputError(f"model_backend is cpu, but {cause}")
    if load.backend == "cuda" and load.device.type != "cuda":
        raise InputError(f"model_backend is cuda, but the device is {load.device}")
    if isinstance(cause, UnavailableError) and load.backend != "reference":
        warn(f"{label} runs on torch's slower kernels: {cause}")


def choose_backend(
    config: Any, load: LoadConfig, context: int, types: Mapping[str, str]
) -> Backend:
    """`types` has the matrices that are stored quantized."""
    graph = None if load.backend == "transformers" else graph_of(config)
    if graph and load.device.type == "cuda" and load.backend != "reference":
        dtype = load.arithmetic(config.dtype)
        if not (fault := why_untrusted(graph, load, dtype, max(context, 1))):
            from engine.modeling.backends.cuda.backend import CudaBackend  # it imports Triton

            return CudaBackend(graph, load, dtype, context)
        if load.backend == "cuda":
            raise UnavailableError(f"model_backend is cuda, but {fault}")
        warn(f"using the slower reference backend, whose text depends on the batch: {fault}")
    if graph and (load.backend == "reference" or why_unusable(load.device)):
        return ReferenceBackend(graph, load, config.dtype, kv_cache_on)
    if graph:
        return CpuBackend(graph, load, config.dtype, types)
    if load.backend not in ("auto", "transformers"):
        cause = "no definition covers its config; auto would fall back to transformers"
        raise InputError(f"model_backend is {load.backend}, but {cause}")
    # Here, since Transformers' modelling code takes seconds to import.
    from engine.modeling.backends.transformers.backend import TransformersBackend

    return TransformersBackend(config, load, context)
