"""A LoRA adapter, merged into the weights as they are read: in float32, and rounded once."""

import math
import re
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from engine.errors import InputError
from engine.modeling.hub import ADAPTER_CONFIG, ModelFiles
from engine.modeling.weights.adapter_config import read_adapter_config
from engine.modeling.weights.names import is_of_text_model, usual_name
from engine.modeling.weights.weight import Weight, stored_in

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save)\.")
_VOCABULARY = re.compile(r"(.+\.)?(embed_tokens|embed_in|embed_out|wte|lm_head)\.weight")


class Adapter:
    """A changed weight is rounded to its base's encoding, unless it is to stay in float32."""

    def __init__(self, files: ModelFiles, in_float32: bool) -> None:
        self.files, self._settings = files, read_adapter_config(files)
        self._encoding = torch.float32 if in_float32 else None
        self._factors: dict[tuple[str, bool], dict[str, Weight]] = {}  # by module and is_embedding
        self._saved: dict[str, Weight] = {}  # whole weights, which replace the base's
        for key, weight in stored_in(files.fetch_adapter()).items():
            if not is_of_text_model(key := key.removeprefix("base_model.model.")):
                continue
            if factor := _FACTOR.fullmatch(key):
                self._factors.setdefault((factor[1], bool(factor[2])), {})[factor[3]] = weight
            elif ".original_module." not in key:  # that is the base's, beside its trained copy
                self._saved[usual_name(_WRAPPER.sub(".", key))] = weight
        if not (self._factors or self._saved):
            raise InputError("its adapter has no weights for the text model")
        self._scales = {key[0]: self._scale(key[0], pair) for key, pair in self._factors.items()}

    @property
    def vocab_size(self) -> int | None:
        """That of a saved embedding or head, which has grown if the fine-tune added tokens."""
        return next(
            (x.shape[0] for name, x in self._saved.items() if _VOCABULARY.fullmatch(name)), None
        )

    def merge(
        self,
        base: Mapping[str, Weight],
        transposed: Container[str],
        tied: tuple[str, ...],
        unused: tuple[str, ...] = (),
    ) -> dict[str, Weight]:
        """The weights that it changes, as they lie in the checkpoint. `tied` are one in the base.

        As in training, a change to one of those leaves the other alone, unless PEFT tied it too.
        """
        changed = {}
        for name, weight in self._saved.items():
            name = _in_base(name, base)
            changed[name] = weight = weight.narrowed(self._encoding or base[name].encoding)
            if name in tied and not self._is_trained_apart(name):
                changed |= {other: weight for other in tied if other not in self._saved}
        for (module, is_embedding), pair in self._factors.items():
            if not (name := usual_name(f"{module}.weight")).startswith(unused):
                name = _in_base(name, base)
                weight = changed.get(name, base[name])
                changed[name] = self._merged(
                    module, weight, pair, is_embedding or name in transposed
                )
        return changed

    def _is_trained_apart(self, name: str) -> bool:
        trained = (f"{module}.weight" for module in self._settings.get("modules_to_save") or ())
        return not self._settings.get("ensure_weight_tying") and name.endswith(tuple(trained))

    def _scale(self, module: str, pair: dict[str, Weight]) -> float:
        def setting(name: str, by_module: str) -> Any:
            patterns = (self._settings.get(by_module) or {}).items()
            own = (value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
            return next(own, self._settings.get(name, 8))

        alpha, rank = setting("lora_alpha", "alpha_pattern"), setting("r", "rank_pattern")
        if type(alpha) not in (int, float):
            raise InputError(f"its {ADAPTER_CONFIG} gives {module} the alpha {alpha!r}")
        if any(len(each.shape) != 2 for each in pair.values()):
            raise InputError(f"it has LoRA on the convolution {module}, which does not load")
        if "A" in pair and rank != pair["A"].shape[0]:
            stated = f"its {ADAPTER_CONFIG} gives {module} the rank {rank!r}"
            raise InputError(f"{stated}, and its weights have another")
        return float(alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank))

    def _merged(
        self, module: str, base: Weight, pair: dict[str, Weight], is_transposed: bool
    ) -> Weight:
        shapes = {name: each.shape for name, each in pair.items()}
        product = (shapes["B"][0], shapes["A"][1]) if len(pair) == 2 else None
        needed = base.shape[::-1] if is_transposed else base.shape
        if product != needed or shapes["A"][0] != shapes["B"][1]:
            raise InputError(f"its adapter's weights for {module} do not fit the base model's")
        scale = self._scales[module]
        encoding = self._encoding or (torch.float16 if base.quantized else base.encoding)

        def rows(part: slice) -> Tensor:
            a, b = pair["A"].read().float(), pair["B"].read().float()
            update = (b @ a[:, part]).T if is_transposed else b[part] @ a
            return (base.rows(part).float() + update * scale).to(encoding)

        return Weight(base.shape, encoding, rows)


def _in_base(name: str, base: Mapping[str, Weight]) -> str:
    if name not in base:
        raise InputError(
            f"its adapter changes {name}, which is not among the base model's stored weights"
        )
    return name
