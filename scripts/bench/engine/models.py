"""The checkpoints of a run, and the files that are made from them."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from safetensors import safe_open

from engine.errors import InputError, one_line
from engine.modeling.hub import ModelFiles


class Model:
    def __init__(self, name: str, store: Path, needs_tokenizer: bool = True) -> None:
        """`store` keeps what is made from the checkpoint, from run to run."""
        try:
            files = ModelFiles(name, revision=None)
            if needs_tokenizer and not files.has_tokenizer:
                raise InputError("it has no tokenizer")
            self._files = files.fetch_weights()
            self.config = transformers.AutoConfig.from_pretrained(
                files.folder, trust_remote_code=False
            )
            if needs_tokenizer:
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                    files.folder, trust_remote_code=False
                )
        except (ValueError, OSError) as error:
            raise InputError(f"cannot load {name}: {one_line(error)}") from None
        self.name, self.folder, self._store = Path(name).name, files.folder, store

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def ask(self, question: str, reply_start: str = "") -> list[int]:
        """A prompt in the chat template, if there is one."""
        if not self.tokenizer.chat_template:
            return self.encode(f"{question}\n\n{reply_start}")
        chat = [{"role": "user", "content": question}]
        text = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return self.encode(text + reply_start)

    def check_room(self, prompt_tokens: int, new_tokens: int) -> None:
        if prompt_tokens + new_tokens > (context := self.config.max_position_embeddings):
            raise InputError(
                f"a prompt of {prompt_tokens:,} tokens and {new_tokens:,} new ones "
                f"do not fit {self.name}'s context of {context:,}"
            )

    @property
    def stored_bytes(self) -> int:
        return sum(file.stat().st_size for file in self._files)

    @property
    def weight_count(self) -> int:
        count = 0
        for file in self._files:
            with safe_open(file, "pt") as tensors:
                names = tensors.keys()
                count += sum(torch.Size(tensors.get_slice(n).get_shape()).numel() for n in names)
        return count

    @property
    def cache_bytes_per_token(self) -> int:
        """Of keys and values in float32."""
        config, heads = self.config, self.config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        width = getattr(config, "num_key_value_heads", heads) * head_size
        return int(config.num_hidden_layers * 2 * width * 4)

    def scrambled(self) -> Path:
        """This model with random weights: as a draft, it costs as much and guesses nothing."""

        def write(folder: Path) -> None:
            torch.manual_seed(0)
            transformers.AutoModelForCausalLM.from_config(self.config).save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

        return self.derived("random", write)

    def derived(self, kind: str, write: Callable[[Path], None]) -> Path:
        """A file or folder that is written once for each state of the checkpoint."""
        sources = [self.folder / "config.json", *self._files]
        state = [(str(file.resolve()), file.stat().st_mtime_ns) for file in sources]
        digest = hashlib.sha256(repr(state).encode()).hexdigest()[:8]
        path = self._store / f"{self.name}-{digest}-{kind}"
        if not path.exists():
            scratch = self._store / f"partial-{os.getpid()}-{kind}"  # so that none is half written
            scratch.mkdir(parents=True, exist_ok=True)
            try:
                write(scratch / kind)
                (scratch / kind).rename(path)
            finally:
                shutil.rmtree(scratch)
        return path
