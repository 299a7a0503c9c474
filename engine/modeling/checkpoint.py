"""A model as Transformers describes it. What can be refused without weights is refused first."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)

from engine.errors import InputError, one_line
from engine.modeling.attention import LayerShape
from engine.modeling.files import ModelFiles
from engine.modeling.forward import Model
from engine.modeling.probe import probe, rehearse
from engine.sampling.packing import DTYPES


class Checkpoint:
    def __init__(
        self, role: str, name: str, revision: str | None, dtype: str, device: torch.device
    ) -> None:
        self.label = f"{role} {name}"
        self._device = device
        with self._explaining("cannot load"):
            self._files = ModelFiles(name, revision)
            config = _read_config(self._files)
            self.dtype = _choose_dtype(dtype, config, device)
            self.tokenizer = _read_tokenizer(self._files)
            generation = _read_generation_config(self._files, config)
        with self._explaining(f"unsupported architecture {config.model_type} in"):
            skeleton = _skeleton(config, self.dtype)
            self.shapes: list[LayerShape] = rehearse(skeleton)  # an estimate, until `load`
            sizes = [
                skeleton.get_input_embeddings().weight.shape[0],
                skeleton.get_output_embeddings().weight.shape[0],
            ]
        self.weight_bytes: int = sum(each.nbytes for each in skeleton.parameters())
        self.context = _context(config.get_text_config())
        if self.tokenizer is not None:
            sizes.append(max(self.tokenizer.get_vocab().values()) + 1)
        self.vocab_size: int = min(sizes)
        self.end_token_ids = self._legal(generation.eos_token_id)
        bos = self._legal(getattr(self.tokenizer or generation, "bos_token_id", None))
        self.bos_token_id = bos[0] if bos else None

    @property
    def cache_bytes_per_token(self) -> int:
        return sum(shape.numbers_per_token for shape in self.shapes) * self.dtype.itemsize

    def load(self, context: int) -> Model:
        """The model with its weights, under our attention, checked for `context` tokens."""
        with self._explaining("cannot load"):
            self._files.fetch_weights()
            model, report = AutoModelForCausalLM.from_pretrained(
                self._files.folder,
                dtype=self.dtype,
                attn_implementation="eager",  # the plainest form of its own, for the probe
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are named below
            )
            # Transformers fills these with random numbers.
            absent = [*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])]
            if absent:
                raise InputError(f"its weights have no {min(absent)} that fits its config.json")
            model.to(self._device)
        with self._explaining(f"unsupported architecture {model.config.model_type} in"):
            self.shapes = probe(model, self.vocab_size, context)
        return model

    def _legal(self, ids: int | list[int] | None) -> tuple[int, ...]:
        """A config that was cut down from a larger model's often keeps ids that it lacks."""
        listed = [ids] if isinstance(ids, int) else ids or []
        return tuple(token for token in listed if 0 <= token < self.vocab_size)

    @contextmanager
    def _explaining(self, problem: str) -> Iterator[None]:
        """A damaged file can surface from Transformers as any exception at all."""
        try:
            yield
        except Exception as error:
            raise InputError(f"{problem} {self.label}: {one_line(error)}") from error


def _read_config(files: ModelFiles) -> Any:
    model_type = PreTrainedConfig.get_config_dict(files.folder)[0].get("model_type")
    if model_type not in CONFIG_MAPPING:
        raise InputError(
            f"unsupported architecture {model_type}: Transformers does not define it, "
            "and remote code never runs"
        )
    return AutoConfig.from_pretrained(files.folder, trust_remote_code=False)


def _read_tokenizer(files: ModelFiles) -> Any:
    if not files.has_tokenizer:
        return None  # AutoTokenizer would make up an empty one
    try:
        return AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"its tokenizer does not load: {one_line(error)}") from error


def _read_generation_config(files: ModelFiles, config: Any) -> Any:
    if (files.folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(files.folder)
    return GenerationConfig.from_model_config(config)


def _choose_dtype(name: str, config: Any, device: torch.device) -> torch.dtype:
    if name != "auto":
        chosen: torch.dtype = getattr(torch, name)
        return chosen
    return config.dtype if device.type != "cpu" and config.dtype in DTYPES else torch.float32


def _skeleton(config: Any, dtype: torch.dtype) -> Model:
    """The model's modules, with no memory behind them."""
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError("it is not a decoder-only language model")
    if getattr(config, "quantization_config", None):
        raise InputError("its checkpoint is quantized")
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation="eager", trust_remote_code=False
        ).eval()


def _context(config: Any) -> int | None:
    """The most tokens that the model takes, if it says.

    Past their original length, LongRoPE and dynamic rotary schemes change with the longest sequence
    in the call, which would tie a text to its batch. For the dynamic one, that length is the limit.
    """
    limits = [getattr(config, "max_position_embeddings", None)]
    rope = getattr(config, "rope_parameters", None) or {}
    for scheme in [rope, *rope.values()]:  # one scheme, or one for each type of layer
        if isinstance(scheme, dict) and scheme.get("rope_type") == "longrope":
            limits.append(scheme["original_max_position_embeddings"])
    return min((limit for limit in limits if limit and limit > 0), default=None)
