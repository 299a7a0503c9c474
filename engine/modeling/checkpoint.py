"""A model as Transformers describes it. What can be refused without weights is refused first."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    GenerationConfig,
)

from engine.errors import InputError, one_line, warn
from engine.modeling.attention import Attention, LayerShape, ReferenceAttention
from engine.modeling.description import (
    context_of,
    read_config,
    read_end_and_start_ids,
    read_tokenizer,
)
from engine.modeling.files import ModelFiles
from engine.modeling.forward import Model, TransformersNetwork
from engine.modeling.gpu_attention import gpu_attention
from engine.modeling.kernels import abi
from engine.modeling.kernels.attention import NativeAttention
from engine.modeling.kernels.matrix import INT8_BYTES, held_dtype
from engine.modeling.lean.network import LeanNetwork, is_lean
from engine.modeling.packed import pack_linear_layers
from engine.modeling.probe import probe, rehearse, trial
from engine.modeling.runner import Network, Runner
from engine.native import UnavailableError
from engine.sampling.packing import DTYPES


class Checkpoint:
    """`limit` shortens the context, or stands in for that of a model that states none.

    `backend` says what runs it: "lean" is the CPU kernels alone, "general" is Transformers with the
    kernels' linear layers and attention, and "torch" is Transformers with torch's.
    """

    def __init__(
        self,
        role: str,
        name: str,
        revision: str | None,
        dtype: str,
        device: torch.device,
        limit: int | None,
        quantize: bool = False,
    ) -> None:
        self.label = f"{role} {name}"
        self._device, self._quantize = device, quantize
        with self._explaining("cannot load"):
            self._files = ModelFiles(name, revision)
            config = read_config(self._files)
            self.dtype = _choose_dtype(dtype, config, device)
            self.tokenizer = read_tokenizer(self._files)
            ends, starts = read_end_and_start_ids(self._files, config, self.tokenizer)
            context = context_of(config.get_text_config(), limit)
        self.name = self._files.name
        self.obstacle = _obstacle_to_kernels(device, self.dtype)
        if quantize and self.obstacle:
            raise InputError(f"cannot quantize {self.label}: {self.obstacle}")
        with self._explaining(f"unsupported architecture {config.model_type} in"):
            self.backend = "torch" if self.obstacle else "lean" if is_lean(config) else "general"
            weight_size = self._weight_size(config)  # the skeleton overwrites the config's dtype
            self._skeleton = skeleton = _skeleton(config, self.dtype)
            self.shapes: list[LayerShape] = rehearse(skeleton, context or 0)  # exact after `load`
            sizes = [
                skeleton.get_input_embeddings().weight.shape[0],
                skeleton.get_output_embeddings().weight.shape[0],
            ]
        if context is None:
            raise InputError(f"{self.label} does not state its context, so set max_model_len")
        self.context = context
        self.weight_bytes = int(skeleton.num_parameters() * weight_size)  # exact after `load`
        if self.tokenizer is not None:
            sizes.append(max(self.tokenizer.get_vocab().values()) + 1)
        self.vocab_size: int = min(sizes)
        # A config that was cut down from a larger model's often keeps ids that it lacks.
        self.end_token_ids = tuple(token for token in ends if 0 <= token < self.vocab_size)
        self.bos_token_id = next((token for token in starts if 0 <= token < self.vocab_size), None)

    @property
    def can_quantize(self) -> bool:
        return self.obstacle is None

    @property
    def multiplies_in_torch(self) -> bool:
        """The general path leaves it a mixture's experts, which are stacks of matrices."""
        has_experts = any(each.dim() > 2 for each in self._skeleton.parameters())
        return self.backend == "torch" or has_experts

    @property
    def cache_bytes_per_token(self) -> int:
        return sum(shape.numbers_per_token for shape in self.shapes) * self.dtype.itemsize

    def as_own_draft(self, name: str) -> Self:
        """This model in 8 bits. Nothing is read again."""
        draft = copy.copy(self)
        draft.label, draft._quantize = f"draft {name}", True
        if self.backend == "lean":
            draft.weight_bytes = int(self._skeleton.num_parameters() * INT8_BYTES)
        return draft

    def revision(self) -> str:
        with self._explaining("cannot load"):
            return self._files.revision()

    def fetch_weights(self) -> None:
        with self._explaining("cannot load"):
            self._files.fetch_weights()

    def load(self) -> Network:
        """The model with its fetched weights, checked and under our attention."""
        if self.backend == "lean":
            with self._explaining("cannot load"):
                lean = LeanNetwork(self._skeleton, self._files.fetch_weights(), self._quantize)
            self.shapes, self.weight_bytes = lean.shapes, lean.weight_bytes
            return lean
        if isinstance(self.obstacle, UnavailableError):
            warn(f"{self.label} runs on torch's slower kernels: {self.obstacle}")
        model = self._load_with_transformers()
        with self._explaining(f"unsupported architecture {model.config.model_type} in"):
            self.shapes = probe(model, self.vocab_size, self.context)
            if self.backend == "general":
                run = partial(trial, model, self.shapes, self.vocab_size, self.context)
                packed_bytes = pack_linear_layers(model, self._quantize, run)
                self.weight_bytes = packed_bytes + sum(each.nbytes for each in model.parameters())
        return TransformersNetwork(model)

    def runner(self, network: Network, blocks: int) -> Runner:
        """The loaded network, with a cache of this many blocks."""
        if self.backend == "torch":
            kind = gpu_attention if self._device.type == "cuda" else ReferenceAttention
            attention: Attention = kind(self.shapes, blocks, self.dtype, self._device)
        else:
            attention = NativeAttention(self.shapes, blocks)
        return Runner(network, attention, self.vocab_size, self._device)

    def _weight_size(self, config: Any) -> float:
        """An estimate. The general path, too, holds all its weights in `dtype` while it loads."""
        if self.backend != "lean":
            return self.dtype.itemsize
        return INT8_BYTES if self._quantize else held_dtype(config.dtype).itemsize

    def _load_with_transformers(self) -> Model:
        with self._explaining("cannot load"):
            model, report = AutoModelForCausalLM.from_pretrained(
                self._files.folder,
                dtype=self.dtype,
                attn_implementation="eager",  # the plainest form of its own, for the probe
                generation_config=GenerationConfig(),  # or it would read and judge the model's
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are named below
            )
            # Transformers fills these with random numbers.
            absent = [*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])]
            if absent:
                raise InputError(f"its weights have no {min(absent)} that fits its config.json")
            return model.to(self._device)

    @contextmanager
    def _explaining(self, problem: str) -> Iterator[None]:
        """A damaged file can surface from Transformers as any exception at all."""
        try:
            yield
        except Exception as error:
            raise InputError(f"{problem} {self.label}: {one_line(error)}") from error


def _obstacle_to_kernels(device: torch.device, dtype: torch.dtype) -> InputError | None:
    if device.type != "cpu":
        return InputError(f"the native kernels run on a CPU, and device is {device}")
    if dtype != torch.float32:
        name = str(dtype).removeprefix("torch.")
        return InputError(f"the native kernels compute in float32, and dtype is {name}")
    try:
        abi.kernels()
    except UnavailableError as error:
        return error
    return None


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
