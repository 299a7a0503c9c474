"""A model as Transformers describes it. What can be refused without weights is refused first."""

import copy
import re
from collections.abc import Iterable, Iterator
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
from engine.modeling.attention import Attention, KVShape, ReferenceAttention
from engine.modeling.backends.cpu import abi
from engine.modeling.backends.cpu.attention import NativeAttention
from engine.modeling.backends.cpu.matrix import INT8_BYTES, held_dtype
from engine.modeling.backends.cpu.model import LeanNetwork, is_lean
from engine.modeling.backends.cuda.attention import gpu_attention
from engine.modeling.backends.transformers.forward import Model, TransformersNetwork
from engine.modeling.backends.transformers.packed import pack_linear_layers
from engine.modeling.backends.transformers.probe import probe, rehearse, trial
from engine.modeling.config import (
    context_of,
    end_and_start_ids,
    read_config,
    read_generation_config,
    read_tokenizer,
    sampling_defaults,
)
from engine.modeling.hub import ModelFiles
from engine.modeling.model_runner import ModelRunner, Network
from engine.sampling.packing import DTYPES
from engine.system.native import UnavailableError

# Older checkpoints store these tables, which follow from the config.
_TABLES = re.compile(r"\.(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(masked_)?bias)$")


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
        tokenizer: str | None = None,
    ) -> None:
        self.label = f"{role} {name}"
        self._device, self._quantize, self._is_copy = device, quantize, False
        with self._explaining("cannot load"):
            self._files = ModelFiles(name, revision)
            self._config = config = read_config(self._files)
            self._stated_dtype = config.dtype  # the skeleton overwrites it
            chosen = self.auto_dtype(device.type) if dtype == "auto" else dtype
            self.dtype: torch.dtype = getattr(torch, chosen)
            self._tokenizer_files = _tokenizer_files(tokenizer) if tokenizer else self._files
            self.tokenizer = self.read_tokenizer()
            self.generation_config = generation = read_generation_config(self._files)
            ends, starts = end_and_start_ids(self._files, config, generation, self.tokenizer)
            context = context_of(config.get_text_config(), limit)
        self.sampling_defaults = (
            sampling_defaults(generation, self.label) if role == "model" else {}
        )
        self.name = self._files.name
        self.obstacle = _obstacle_to_kernels(device, self.dtype)
        if quantize and self.obstacle:
            raise InputError(f"cannot quantize {self.label}: {self.obstacle}")
        with self._explaining(f"unsupported architecture {config.model_type} in"):
            self.backend = "torch" if self.obstacle else "lean" if is_lean(config) else "general"
            weight_size = self._weight_size()
            self._skeleton = skeleton = _skeleton(config, self.dtype)
            self.shapes: list[KVShape] = rehearse(skeleton, context or 0)  # exact after `load`
            sizes = [
                skeleton.get_input_embeddings().weight.shape[0],
                skeleton.get_output_embeddings().weight.shape[0],
            ]
        if context is None:
            raise InputError(f"{self.label} does not state its context, so set max_model_len")
        self.context, self.own_context = context, context_of(config.get_text_config(), None)
        self.weight_bytes = int(skeleton.num_parameters() * weight_size)  # exact after `load`
        if self.tokenizer is not None:
            sizes.append(max(self.tokenizer.get_vocab().values()) + 1)
        self.vocab_size: int = min(sizes)
        # A config that was cut down from a larger model's often keeps ids that it lacks.
        self.end_token_ids = tuple(token for token in ends if 0 <= token < self.vocab_size)
        if self.tokenizer is not None and (lost := sorted({*ends} - {*self.end_token_ids})):
            warn(f"{self.label} cannot write the end token {lost[0]} that its files name")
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

    def auto_dtype(self, device_type: str) -> str:
        keeps_own = device_type != "cpu" and self._stated_dtype in DTYPES
        return str(self._stated_dtype).removeprefix("torch.") if keeps_own else "float32"

    def as_own_draft(self, name: str) -> Self:
        """This model in 8 bits. Nothing is read again."""
        draft = copy.copy(self)
        draft.label, draft._quantize, draft._is_copy = f"draft {name}", True, True
        if self.backend == "lean":
            draft.weight_bytes = int(self._skeleton.num_parameters() * INT8_BYTES)
        return draft

    def revision(self) -> str:
        with self._explaining("cannot load"):
            return self._files.revision()

    def tokenizer_revision(self) -> str | None:
        """None for the model's own, which `revision` covers."""
        files = self._tokenizer_files
        return None if files.folder.samefile(self._files.folder) else files.revision(False)

    def read_tokenizer(self, **how: Any) -> Any:
        return read_tokenizer(self._tokenizer_files, self._config, **how)

    def fetch_weights(self) -> None:
        with self._explaining("cannot load"):
            self._files.fetch_weights()

    def load(self) -> Network:
        """The model with its fetched weights, checked and under our attention."""
        if self.backend == "lean":
            with self._explaining("cannot load"):
                lean = LeanNetwork(self._skeleton, self._files.fetch_weights(), self._quantize)
            self.shapes, self.weight_bytes = lean.shapes, lean.weight_bytes
            self._report_conflicts(lean.unread, lean.is_untied)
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

    def runner(self, network: Network, blocks: int) -> ModelRunner:
        """The loaded network, with a cache of this many blocks."""
        if self.backend == "torch":
            kind = gpu_attention if self._device.type == "cuda" else ReferenceAttention
            attention: Attention = kind(self.shapes, blocks, self.dtype, self._device)
        else:
            attention = NativeAttention(self.shapes, blocks)
        return ModelRunner(network, attention, self.vocab_size, self._device)

    def _weight_size(self) -> float:
        """An estimate. The general path, too, holds all its weights in `dtype` while it loads."""
        if self.backend != "lean":
            return self.dtype.itemsize
        return INT8_BYTES if self._quantize else held_dtype(self._stated_dtype).itemsize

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
            embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
            is_untied = self._is_tied() and embedding.weight is not head.weight
            model = model.to(self._device)
        self._report_conflicts(report["unexpected_keys"], is_untied)
        return model

    def _is_tied(self) -> bool:
        skeleton = self._skeleton
        return skeleton.get_input_embeddings().weight is skeleton.get_output_embeddings().weight

    def _report_conflicts(self, unread: Iterable[str], is_untied: bool) -> None:
        """Where the weights and the config disagree, it runs as in Transformers, and says so."""
        if self._is_copy:
            return
        if names := sorted(name for name in unread if not _TABLES.search(name)):
            listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")
            warn(
                f"{self.label} runs without weights that its config.json has no place for: {listed}"
            )
        if is_untied:
            warn(
                f"{self.label} sets tie_word_embeddings, but stores a head that differs from its "
                "embedding; that head is used"
            )

    @contextmanager
    def _explaining(self, problem: str) -> Iterator[None]:
        """A damaged file can surface from Transformers as any exception at all."""
        try:
            yield
        except Exception as error:
            raise InputError(f"{problem} {self.label}: {one_line(error)}") from error


def _tokenizer_files(name: str) -> ModelFiles:
    try:
        files = ModelFiles(name, None)
        if not files.has_tokenizer:
            raise InputError("it has no tokenizer's files")
    except InputError as error:
        raise InputError(f"tokenizer {name}: {error}") from None
    return files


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
