"""Finds a model's files, in a folder or on the hub. Weights are fetched only when asked for."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, model_info, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from tqdm.auto import tqdm

from engine.errors import InputError, one_line

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
_DESCRIPTION = [
    *_VOCABULARIES,
    _INDEX,
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
]
TEKKEN = "tekken.json"  # Mistral's own form, read only where there is no other
ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_LFS_POINTER = b"version https://git-lfs"
_NO_NAME = "it is neither a folder nor a hub name"
_LISTING_SECONDS = 10
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


class Repo:
    """A model's repository on the hub."""

    def __init__(self, name: str) -> None:
        self._name = name

    def download(
        self, patterns: list[str], revision: str | None, probe: str = "config.json", **how: Any
    ) -> Path:
        """Its snapshot's folder. `probe` is a file that it has."""
        try:
            folder = snapshot_download(
                self._name, revision=revision, allow_patterns=patterns, **how
            )
        except HFValidationError:
            raise InputError(_NO_NAME) from None
        except OSError as error:
            # A mirror may name a commit that it does not hold, and still serve Transformers.
            cause = error if isinstance(error, HfHubHTTPError) else error.__cause__
            is_unlisted = isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404
            if is_unlisted and (commit := self.served_commit(revision, probe)) != revision:
                return self.download(patterns, commit, probe, **how)
            raise InputError(_why_not(error, revision)) from None
        return Path(folder)

    def served_commit(self, revision: str | None, probe: str = "config.json") -> str | None:
        with suppress(OSError):
            path = hf_hub_download(self._name, probe, revision=revision, tqdm_class=_NoBar)
            return Path(path).parents[probe.count("/")].name
        return revision

    def names(self, revision: str | None) -> list[str]:
        """Those of its files. A ConnectionError says why the hub gave none, fit to show."""
        try:
            info = model_info(self._name, revision=revision, timeout=_LISTING_SECONDS)
        except HFValidationError:
            raise InputError(_NO_NAME) from None
        except RevisionNotFoundError as error:
            raise InputError(_why_not(error, revision)) from None
        except Exception as error:  # those of its HTTP library have no base in common with OSError
            raise ConnectionError(_why_not(error, revision)) from None
        return [each.rfilename for each in info.siblings or ()]

    def cached(self, revision: str | None) -> Path | None:
        """The folder of whatever has been fetched of it."""
        with suppress(InputError):
            return self.download([], revision, local_files_only=True)
        return None


class ModelFiles:
    def __init__(self, name: str, revision: str | None) -> None:
        self.source, self._repo = name, Repo(name)
        self.folder = Path(name).expanduser()
        self._is_local = self.folder.exists()
        if self._is_local and not self.folder.is_dir():
            raise InputError(_what_file(self.folder))
        if not self._is_local:
            patterns = [*_DESCRIPTION, ADAPTER_CONFIG, _NAMED_TEMPLATES]
            self.folder = self._repo.download(patterns, revision, tqdm_class=_NoBar)
            # Where a commit cannot be listed, the client gives whatever part of it is cached.
            if self.has("config.json") and not self.has_tokenizer:
                self.folder = self._repo.download(
                    patterns, self._repo.served_commit(revision), tqdm_class=_NoBar
                )
            if not self.has_tokenizer:
                self._fetch([TEKKEN])

    def read_json(self, name: str) -> dict[str, Any]:
        if not self.has(name):
            raise InputError(f"it has no {name}")
        try:
            settings = json.loads((self.folder / name).read_bytes())
        except ValueError as error:
            refuse_pointer(self.folder / name)
            raise InputError(f"its {name} does not load: {error}") from None
        if not isinstance(settings, dict):
            raise InputError(f"its {name} is not a JSON object")
        return settings

    def refuse_pointers(self) -> None:
        """For when its files have failed to load. One that nothing reads does no harm."""
        for path in self._described():
            refuse_pointer(path)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def unfetched_names(self) -> list[str]:
        """Those of all its files on the hub, if that answers."""
        with suppress(ConnectionError, InputError):
            return self._repo.names(self.folder.name)
        return []

    @property
    def name(self) -> str:
        """The same by any path to the folder."""
        return Path(os.path.abspath(self.folder)).name if self._is_local else self.source

    @property
    def is_adapter(self) -> bool:
        return self.has(ADAPTER_CONFIG) or any(self.folder.glob("adapter_model.*"))

    @property
    def has_whole_weights(self) -> bool:
        return self.has(_WEIGHTS) or self.has(_INDEX)

    @property
    def has_tokenizer(self) -> bool:
        return any(map(self.has, (*_VOCABULARIES, TEKKEN)))

    @property
    def has_only_tekken(self) -> bool:
        return self.has(TEKKEN) and not any(map(self.has, _VOCABULARIES))

    def revision(self, weights: Iterable[Path] = ()) -> str:
        """The hub's commit, or a hash of a folder's description and these files."""
        if not self._is_local:
            return self.folder.name
        return digest([*self._described(), *weights])

    def model_revision(self) -> str:
        return self.revision(self.fetch_weights() if self._is_local else ())

    def adapter_revision(self) -> str:
        return self.revision([self.folder / ADAPTER_CONFIG, self.fetch_adapter()])

    def fetch_adapter(self) -> Path:
        return self._safetensors([_ADAPTER_WEIGHTS])[0]

    def fetch_weights(self) -> list[Path]:
        """As in Transformers, a single file wins over an index, which may be a stale one."""
        names = [_WEIGHTS]
        if self.has(_INDEX) and not self.has(_WEIGHTS):
            shards = {*json.loads((self.folder / _INDEX).read_bytes())["weight_map"].values()}
            if not all(map(self.has, shards)):
                self._fetch(names)
            names = names if self.has(_WEIGHTS) else sorted(shards)
        return self._safetensors(names)

    def _safetensors(self, names: list[str]) -> list[Path]:
        self._fetch(names)
        for name in names:
            if not self.has(name):
                raise InputError(
                    f"it has no {name}; GGUF apart, weights load from safetensors alone"
                )
            refuse_pointer(self.folder / name)
        return [self.folder / name for name in names]

    def _described(self) -> list[Path]:
        return sorted(path for name in _DESCRIPTION for path in self.folder.glob(name))

    def _fetch(self, names: list[str]) -> None:
        if not self._is_local and not all(map(self.has, names)):
            # A snapshot is named by its commit. With the configs, some file always matches.
            self._repo.download([*names, "config.json", ADAPTER_CONFIG], revision=self.folder.name)


def digest(paths: Iterable[Path]) -> str:
    whole = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{whole.hexdigest()}"


def is_gguf(path: Path) -> bool:
    """By its name or else its content, since Ollama names its files by their hashes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def _why_not(error: BaseException, revision: str | None) -> str:
    cause = error if isinstance(error, RepositoryNotFoundError) else error.__cause__ or error
    if isinstance(cause, GatedRepoError):
        return f"it is gated: accept its terms on its page of the hub, and {_LOG_IN}"
    if isinstance(cause, RepositoryNotFoundError):
        return (
            f"there is no such folder, and the hub shows no such model; if it is private, {_LOG_IN}"
        )
    at = f" at revision {revision}" if revision else ""
    return f"there is no such folder, and the hub did not provide it{at}: {one_line(cause)}"


def _what_file(path: Path) -> str:
    if is_gguf(path):
        return "it is a GGUF file, which can only be a model or a draft"
    if path.suffix.lower() in (".yaml", ".yml"):
        return "it is a YAML file, which goes to --config"
    kind = f"{path.suffix} file" if path.suffix else "file"
    return f"it is a {kind}; give the folder that holds config.json and the weights"


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(
                f"its {path.name} is a Git LFS pointer, and not the file; run `git lfs pull` there"
            )
