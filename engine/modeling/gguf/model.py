"""A model in GGUF. All but its weights' values is read and checked as it is opened."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.errors import InputError
from engine.modeling.architectures import graph_of
from engine.modeling.gguf.families import FAMILIES, config_of
from engine.modeling.gguf.header import Header, read_header, read_split
from engine.modeling.gguf.places import find_tensors
from engine.modeling.gguf.settings import Settings
from engine.modeling.gguf.tensor import StoredTensor
from engine.modeling.gguf.tokenizer import end_token_ids, tokenizer_of
from engine.modeling.gguf.transforms import restore
from engine.modeling.graph import Graph
from engine.modeling.weights.weight import Weight

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class GgufModel:
    """It does not keep the tokenizer's metadata, in which a large vocabulary takes 100 MB."""

    def __init__(self, paths: list[Path], with_tokenizer: bool = True) -> None:
        self._first = paths[0]
        metadata, _ = header = read_split(paths)
        file = Settings(header, _architecture(metadata))
        self.config = config_of(file)
        if not (graph := graph_of(self.config)):
            raise InputError(f"it is a {file.architecture} with keys that no definition computes")
        self._weights = self._restored(file, graph)
        _refuse_unfinished(file.tensors)
        self.has_mtp = f"blk.{file.layers}.nextn.shared_head_norm.weight" in file.tensors
        own_keys = {x: y for x, y in metadata.items() if x.startswith(f"{file.architecture}.")}
        self._file = Settings(Header(own_keys, file.tensors), file.architecture)
        self.generation_config = _generation_config(metadata)
        self.tokenizer = tokenizer_of(metadata) if with_tokenizer else None

    def fetch_weights(self) -> dict[str, Weight]:
        """As its checkpoint would have them, by their names there."""
        return self._weights

    def mtp_weights(self, graph: Graph) -> dict[str, Weight]:
        """Those of its multi-token prediction layer, which has this graph."""
        return self._restored(self._file, graph)

    def read_tokenizer(self, **how: Any) -> Any:
        """Another one. `how` overrides the file's settings, such as add_bos_token."""
        return tokenizer_of(read_header(self._first).metadata, **how)

    def _restored(self, file: Settings, graph: Graph) -> dict[str, Weight]:
        weights = {name: each.as_weight() for name, each in find_tensors(file, graph).items()}
        restore(weights, graph, self.config, file.architecture)
        return weights


def _architecture(metadata: dict[str, Any]) -> str:
    """Refuses a file that is no language model of ours."""
    kind, name = metadata.get("general.type", "model"), metadata.get("general.architecture")
    if kind == "adapter":
        raise InputError("it is a GGUF LoRA adapter, and adapters load only in PEFT's format")
    if kind == "mmproj" or name == "clip":
        raise InputError("it is an mmproj file, a vision or audio tower; give the model's own file")
    if kind == "imatrix":
        raise InputError("it is an importance matrix; give the model's own file")
    if not isinstance(name, str):
        raise InputError("it has no key general.architecture")
    if name not in FAMILIES:
        raise InputError(
            f"unsupported architecture {name!r:.40}: a GGUF file must be one of "
            f"{', '.join(FAMILIES)}; others may load from safetensors"
        )
    if not metadata.get(f"{name}.attention.causal", True):
        raise InputError("its attention is not causal, so it cannot write text")
    if "prism.hadamard.version" in metadata:
        raise InputError("its weights have a Hadamard rotation, which no definition computes")
    return name


def _refuse_unfinished(tensors: Mapping[str, StoredTensor]) -> None:
    """A downloader may give a file its whole size at once. No real norm's gains are all zero."""
    last_norms = {x.path: (name, x) for name, x in tensors.items() if name.endswith("norm.weight")}
    for path, (name, tensor) in last_norms.items():
        if not tensor.as_weight().read().any():
            raise InputError(
                f"{path.name} is unfinished or damaged: its tensor {name} is all zeros"
            )


def _generation_config(metadata: dict[str, Any]) -> dict[str, Any]:
    config = {
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": end_token_ids(metadata),
    }
    for name, key in _SAMPLING.items():
        if (value := metadata.get(f"general.sampling.{key}")) is not None:
            # The author wrote 0.6, and not the float32 that is nearest to it.
            config[name] = float(f"{value:.6g}") if isinstance(value, float) else value
    return config
