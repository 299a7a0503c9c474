"""A model's config, tokenizer and backend. It refuses all that it can before the weights."""

import copy
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import torch

from engine.errors import InputError, listed, one_line, restated, warn
from engine.modeling import precision
from engine.modeling.adapter_base import base_and_adapter
from engine.modeling.architectures import gemma4_assistant
from engine.modeling.backends.base import LoadConfig, Model, Source
from engine.modeling.backends.choice import check_backend, choose_backend
from engine.modeling.config import (
    context_of,
    end_and_start_ids,
    lengthen_rope,
    read_config,
    read_generation_config,
    read_tokenizer,
    resize_vocabulary,
    sampling_defaults,
)
from engine.modeling.gguf.files import GgufFiles
from engine.modeling.gguf.model import GgufModel
from engine.modeling.hub import ModelFiles
from engine.modeling.weights.lora import Adapter
from engine.system.native import UnavailableError

# Older checkpoints store these tables, which follow from the config.
_TABLES = re.compile(r"\.(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(masked_)?bias)$")


class IsAssistantError(InputError):
    """These files are a draft head, which cannot run alone."""

    def __init__(self, label: str, files: ModelFiles, config: Any) -> None:
        super().__init__(f"{label} is an assistant; give it as draft, beside its own model")
        self.files, self.config = files, config


class Checkpoint:
    """`limit` shortens the context, or stands in for that of a model that states none."""

    def __init__(
        self,
        role: str,
        name: str,
        load: LoadConfig,
        limit: int | None = None,
        revision: str | None = None,
        tokenizer: str | None = None,
        adapter: str | None = None,
    ) -> None:
        self.label, self._load, self._is_copy = f"{role} {name}", load, False
        with self._explaining("cannot load"):
            files, tuned = base_and_adapter(name, adapter, revision)
            if tuned and not adapter:
                self.label += f" (an adapter of {files.source})"
            self._files = files
            self._adapter = Adapter(tuned, load.dtype == torch.float32) if tuned else None
            # A fine-tune's own tokenizer and settings come first.
            tuned_tokenizer = tuned if tuned and tuned.has_tokenizer else None
            self._tokenizer_files = _tokenizer_files(tokenizer) if tokenizer else tuned_tokenizer
            self._own_tokenizer = tuned_tokenizer or files
            self._source = source = self._open(files)
            if isinstance(source, GgufModel):
                config, written = source.config, source.generation_config
            else:
                config, written = read_config(source), source.read_json("config.json")
                if config.model_type in gemma4_assistant.MODEL_TYPES:
                    raise IsAssistantError(self.label, source, config)
            self._config = config
            if self._adapter and (size := self._adapter.vocab_size):
                resize_vocabulary(config.get_text_config(), size)
            self.tokenizer = self.read_tokenizer()
            newest = tuned if tuned and tuned.has("generation_config.json") else source
            generation = (
                written if isinstance(newest, GgufModel) else read_generation_config(newest)
            )
            self.generation_config = generation
            # Beside a tower, it may stand in the text model's config alone.
            config.dtype = config.dtype or config.get_text_config().dtype
            ends, starts = end_and_start_ids(written, config, generation, self.tokenizer)
            self.own_context = context_of(text := config.get_text_config(), None)
            if role == "model":  # a draft's limit is the model's, and nobody's choice
                lengthen_rope(text, limit)
            context = context_of(text, limit)
        self.sampling_defaults = sampling_defaults(
            generation if role == "model" else {}, self.label
        )
        check_backend(load, self.label)
        with self._explaining("cannot load"):
            self.stored_types = precision.stored_types(source, config, load)
        if self.stored_types:
            precision.require_room_to_widen(config, load, self.label)
        self.auto_cache_dtype = auto = precision.auto_cache_dtype(self.is_gguf, config, load)
        self._load = load = precision.with_cache_dtype(load, auto, self.label)
        with self._explaining(f"unsupported architecture {config.model_type} in"):
            self.backend = choose_backend(config, load, context or 0, self.stored_types)
        if context is None:
            raise InputError(f"{self.label} does not state its context, so set max_model_len")
        self.name, self.context = (tuned or files).name, context
        self.vocab_size = self.backend.vocab_size
        if self.tokenizer is not None:
            self.vocab_size = min(self.vocab_size, max(self.tokenizer.get_vocab().values()) + 1)
        # A config that was cut down from a larger model's often keeps ids that it lacks.
        self.end_token_ids = tuple(token for token in ends if 0 <= token < self.vocab_size)
        if self.tokenizer is not None and (lost := sorted({*ends} - {*self.end_token_ids})):
            warn(f"{self.label} cannot write the end token {lost[0]} that its files name")
        self.bos_token_id = next((token for token in starts if 0 <= token < self.vocab_size), None)

    @property
    def config(self) -> Any:
        return self._config

    @property
    def source(self) -> Source:
        return self._source

    @property
    def dtype(self) -> torch.dtype:
        return self._load.dtype_for(self._config.dtype)

    @property
    def is_gguf(self) -> bool:
        return isinstance(self._source, GgufModel)

    @property
    def cache_dtype(self) -> torch.dtype:
        return self._load.cache_dtype_for(self._config.dtype)

    @property
    def widened_types(self) -> list[str]:
        """The quantized types that take 16 bits or more once loaded."""
        kept = () if self._adapter else self.backend.kept_types
        return [] if self._load.quantization else sorted({*self.stored_types.values()} - {*kept})

    def auto_dtype(self, device_type: str) -> str:
        return precision.dtype_name(
            LoadConfig(torch.device(device_type)).dtype_for(self._config.dtype)
        )

    def as_own_draft(self, load: LoadConfig) -> Self:
        """This model, loaded in another way. Nothing is read again."""
        draft = copy.copy(self)
        draft.label, draft._load, draft._is_copy = f"draft {self._files.source}", load, True
        draft.backend = choose_backend(self._config, load, self.context, self.stored_types)
        return draft

    def revision(self) -> str:
        with self._explaining("cannot load"):
            base, adapter = self._files.model_revision(), self._adapter
            return f"{base}+{adapter.files.adapter_revision()}" if adapter else base

    def tokenizer_revision(self) -> str | None:
        """None for the model's own, which `revision` covers."""
        files, own = self._tokenizer_files, self._own_tokenizer
        if files is None or (isinstance(own, ModelFiles) and files.folder.samefile(own.folder)):
            return None
        return files.revision()

    def read_tokenizer(self, **how: Any) -> Any:
        if isinstance(source := self._tokenizer_files or self._source, GgufModel):
            return source.read_tokenizer(**how) if how else source.tokenizer
        return read_tokenizer(source, self._config, **how)

    def fetch_weights(self) -> None:
        with self._explaining("cannot load"):
            self._source.fetch_weights()

    def load(self) -> Model:
        """Where the weights and the config disagree, it runs as in Transformers, and says so."""
        with self._explaining("cannot load"):
            model, conflicts = self.backend.load(self._source, self._adapter)
        if not self._is_copy:
            self._report(*conflicts)
        return model

    def _open(self, files: ModelFiles | GgufFiles) -> Source:
        if isinstance(files, ModelFiles):
            return files
        if self._load.backend == "transformers":
            raise InputError(
                "it is a GGUF file, and model_backend transformers loads only safetensors"
            )
        return GgufModel(files.paths, with_tokenizer=self._tokenizer_files is None)

    def _explaining(self, problem: str) -> AbstractContextManager[None]:
        return explaining(problem, self.label)

    def _report(self, unread: list[str], is_untied: bool) -> None:
        if names := sorted(name for name in unread if not _TABLES.search(name)):
            shown = listed(names, 4)
            warn(
                f"{self.label} runs without weights that its config.json has no place for: {shown}"
            )
        if is_untied and self._config.get_text_config().tie_word_embeddings:
            warn(
                f"{self.label} sets tie_word_embeddings, but stores a head that differs from its "
                "embedding; that head is used"
            )


@contextmanager
def explaining(problem: str, label: str) -> Iterator[None]:
    """A damaged file can surface from Transformers as any exception at all."""
    try:
        yield
    except (UnavailableError, IsAssistantError):  # neither is a fault of the files
        raise
    except (LookupError, ArithmeticError) as error:
        cause = f"a setting in its files is missing or out of range ({error!r})"
        raise InputError(f"{problem} {label}: {cause}") from error
    except Exception as error:
        raise InputError(f"{problem} {label}: {one_line(error)}") from error


def _tokenizer_files(name: str) -> ModelFiles:
    with restated(f"tokenizer {name}: "):
        if not (files := ModelFiles(name, None)).has_tokenizer:
            raise InputError("it has no tokenizer's files")
    return files
