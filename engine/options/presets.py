"""The recipes and presets that ship with the package, which --config takes by name."""

import difflib
import os
from pathlib import Path

from engine.errors import InputError


def shipped() -> dict[str, Path]:
    """The build puts their folders into the package. In a clone, they lie beside it."""
    package = Path(__file__).parents[1]
    root = package if (package / "configs").is_dir() else package.parent
    folders = (root / "models", root / "configs")
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}


def locate(config: str) -> str:
    """A file wins over a name. A folder does not: `gpt2` is a likely name for a model's."""
    if os.path.exists(config) and not os.path.isdir(config):
        return config
    known = shipped()
    if config in known:
        return str(known[config])
    if os.path.isdir(config):
        raise InputError(f"{config} is a folder, and a config is a YAML file")
    guesses = difflib.get_close_matches(Path(config).stem.lower(), known, n=1, cutoff=0.7)
    hint = f"did you mean {guesses[0]}?" if guesses else f"these come built in: {', '.join(known)}"
    raise InputError(f"{config}: No such file or directory; {hint}")
