"""The command line. Later wins: defaults, each --config in order, flags."""

import argparse
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from engine.errors import InputError
from engine.options.call import Call
from engine.options.config_file import checked, read_config
from engine.options.declare import Option, Options, by_name, unknown_option
from engine.options.presets import locate, shipped
from engine.options.sampling import MODEL_DEFAULTS, with_one_constraint


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


class CommandLine:
    """A flag for each option of `groups`. `against` is the help of a second --config."""

    def __init__(
        self,
        arguments: Sequence[str],
        groups: Mapping[str, type[Options]],
        against: str | None = None,
        **about: Any,
    ) -> None:
        parser = _Parser(allow_abbrev=False, argument_default=argparse.SUPPRESS, **about)
        # argparse would take -1e-3 for a flag.
        parser._negative_number_matcher = re.compile(r"-\.?\d")
        config = (
            f"a YAML file of options, NAME=VALUE, or one of {', '.join(shipped())}; later ones win"
        )
        helps = {"config": f"{config}, and flags win over all", "against": against}
        layers = [name for name, help in helps.items() if help]
        for name in layers:
            parser.add_argument(as_flag(name), action="append", metavar="FILE", help=helps[name])
        for title, group in groups.items():
            section = parser.add_argument_group(title)
            for option in group.declared().values():
                section.add_argument(as_flag(option.name), **_how_to_parse(option))

        own = by_name(groups.values())
        namespace, strangers = parser.parse_known_args(arguments)
        _refuse(strangers, map(as_flag, [*layers, *own]))
        # A config that was written for generating serves every command.
        self._options = by_name(Call.groups().values()) | own
        self.files: list[str] = []  # all that were read
        self._read: dict[str, dict[str, Any]] = {}
        given = vars(namespace)
        self.configs, self.against = given.pop("config", []), given.pop("against", [])
        self._flags = {name: self._checked(own[name], value) for name, value in given.items()}

    def values(self, configs: Iterable[str]) -> dict[str, Any]:
        """The checked values that these configs and the flags set."""
        return self.without_flags(configs) | with_one_constraint(self._flags)

    def without_flags(self, configs: Iterable[str]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for config in configs:
            if config not in self._read:  # a pipe gives its text only once
                self._read[config] = self._read_layer(config)
            values |= with_one_constraint(self._read[config])
        return values

    def _read_layer(self, config: str) -> dict[str, Any]:
        if not is_assignment(config):
            return read_config(locate(config), self._options, self.files)
        spelled, _, text = config.partition("=")
        if (option := self._options.get(spelled.replace("-", "_"))) is None:
            raise InputError(f"{config:.80}: {unknown_option(spelled, self._options)}")
        return {option.name: self._checked(option, option.kind.parse(text))}

    def _checked(self, option: Option, value: Any) -> Any:
        is_none = value == [None]  # how `none` arrives for a list
        return checked(option, None if is_none else value, self.files)


def is_assignment(config: str) -> bool:
    """Whether it is NAME=VALUE, which stands for a config of one line. A file wins."""
    return bool(re.match(r"[\w-]+=", config)) and not os.path.isfile(config)


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _refuse(strangers: list[str], known: Iterable[str]) -> None:
    if strangers and re.match("--?[A-Za-z]", strangers[0]):
        raise InputError(unknown_option(strangers[0].partition("=")[0], known))
    if strangers:
        raise InputError(
            f"unexpected {strangers[0]!r}; quote a value that has spaces, "
            "and write --option=VALUE if it starts with a dash"
        )


def _how_to_parse(option: Option) -> dict[str, Any]:
    kind = option.kind
    default = "none" if option.default in (None, ()) else str(option.default).lower()
    if option.name in MODEL_DEFAULTS:
        default = f"the model's, or {default}"
    how: dict[str, Any] = {"help": f"{option.help} (default: {default})"}
    if kind.stores is bool:
        return how | {"action": argparse.BooleanOptionalAction}
    how |= {"type": kind.parse, "metavar": kind.metavar}
    return how | {"nargs": "*", "action": "extend"} if kind.stores is tuple else how
