"""Finds a model's GGUF files: by a path, or by a tag in a folder or on the hub."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from engine.errors import InputError, listed
from engine.modeling.hub import ModelFiles, Repo, digest, is_gguf

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_BESIDE_THE_MODEL = re.compile(r"mmproj|^mtp-|^imatrix|\.imatrix\.gguf$", re.IGNORECASE)
_MOST_LISTED = 40


class GgufFiles(NamedTuple):
    """One file, or the parts of a split one. Nothing that lies beside them counts."""

    source: str
    paths: list[Path]
    commit: str | None = None  # if they are the hub's

    @property
    def name(self) -> str:
        """The same by any path to any part."""
        return self.source if self.commit else self.paths[0].name

    def model_revision(self) -> str:
        return self.commit or digest(self.paths)


def model_files(name: str, revision: str | None) -> ModelFiles | GgufFiles:
    """A model's files in either format. Where there are both, safetensors win."""
    path, (source, _, tag) = Path(name).expanduser(), name.rpartition(":")
    if is_gguf(path):
        return GgufFiles(name, _paths(path.parent, path.name))
    if not path.exists() and source and tag:
        return _tagged(name, source, tag, revision)
    if not path.exists() and path.suffix.lower() == ".gguf":
        raise InputError("there is no such file; one on the hub is named as org/repo:Q4_K_M")
    files = ModelFiles(name, revision)
    if files.has_whole_weights or files.is_adapter:
        return files
    names = _in_folder(path) if path.is_dir() else files.unfetched_names()
    if "model.safetensors" in names or not (models := _models(names)):
        return files
    if path.is_dir() and len(models) == 1:
        return GgufFiles(name, _paths(path, models[0]))
    choices = listed(models, _MOST_LISTED)
    raise InputError(f"it has GGUF files, so choose one as {name}:TAG from {choices}")


def _tagged(name: str, source: str, tag: str, revision: str | None) -> GgufFiles:
    if (folder := Path(source).expanduser()).is_dir():
        return GgufFiles(name, _paths(folder, _choose(_in_folder(folder), tag, "it")))
    repo = Repo(source)
    try:
        first = _choose(repo.names(revision), tag, "it")
    except ConnectionError as error:
        if not (cached := repo.cached(revision)):
            raise InputError(str(error)) from None
        first = _choose(_in_folder(cached), tag, "the hub is out of reach, and its cache")
        return GgufFiles(name, _paths(cached, first), cached.name)
    folder = repo.download([*map(glob.escape, _parts(first))], revision, probe=first)
    return GgufFiles(name, _paths(folder, first), folder.name)


def _choose(names: Iterable[str], tag: str, owner: str) -> str:
    """A tag is any piece of a name between separators, but Q6_K is no piece of Q6_K_L."""
    if not (models := _models(names)):
        raise InputError(f"{owner} has no GGUF model")
    piece = re.compile(rf"(^|[-._/]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    matches = [tag] if tag in models else [*filter(piece.search, models)]
    if not matches:
        raise InputError(
            f"{owner} has no GGUF file tagged {tag}, only {listed(models, _MOST_LISTED)}"
        )
    if matches[1:]:
        several = f"{owner} has several GGUF files tagged {tag}"
        raise InputError(f"{several}, so give more of one's name: {listed(matches, _MOST_LISTED)}")
    return matches[0]


def _models(names: Iterable[str]) -> list[str]:
    """The first part of each."""
    files = (name for name in names if name.lower().endswith(".gguf"))
    own = (name for name in files if not _BESIDE_THE_MODEL.search(name.rpartition("/")[2]))
    return sorted({_part(name, 1) for name in own})


def _part(name: str, number: int) -> str:
    split = _PART.fullmatch(name)
    return f"{split[1]}-{number:05}-of-{split[2]}{split[3]}" if split else name


def _parts(name: str) -> list[str]:
    count = int(split[2]) if (split := _PART.fullmatch(name)) else 0
    return [_part(name, number + 1) for number in range(count)] or [name]


def _paths(folder: Path, name: str) -> list[Path]:
    """Links stay as they are, since the hub's cache has the parts' names only in those."""
    paths = [Path(os.path.abspath(folder)) / each for each in _parts(name)]
    if missing := next((path for path in paths if not path.is_file()), None):
        raise InputError(f"its {'part ' if paths[1:] else ''}{missing.name} is missing")
    return paths


def _in_folder(folder: Path) -> list[str]:
    """Publishers give each large split model a folder of its own."""
    paths = (path for depth in ("*", "*/*") for path in folder.glob(f"{depth}.[gG][gG][uU][fF]"))
    return [path.relative_to(folder).as_posix() for path in paths]
