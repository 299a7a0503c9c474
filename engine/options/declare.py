"""An option is a dataclass field. Its keyword, flag, YAML key and row field follow from that."""

import copy
import difflib
import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

from engine.options.kinds import Kind


class UnsetInt(int):
    """A default that the model or the kind of request may replace. It is still the plain number
    to whoever reads it, and keeps its mark through copies."""


class UnsetFloat(float):
    """As UnsetInt."""


class Option(NamedTuple):
    name: str
    default: Any
    kind: Kind
    help: str
    nullable: bool

    def check(self, value: Any) -> Any:
        is_unset = isinstance(value, UnsetInt | UnsetFloat) and value == self.default
        if is_unset or value is self.default:
            return self.default
        return None if value is None and self.nullable else self.kind.check(value, self.name)


def option(default: Any, kind: Kind, help: str, *, nullable: bool = False) -> Any:
    """Declares a field of an `Options` class. None is legal where it is the default."""
    metadata = {"kind": kind, "help": help, "nullable": nullable or default is None}
    return field(default=default, metadata=metadata)


def borrowed(group: type["Options"], name: str, help: str | None = None) -> Any:
    """Another group's option, for a command that does not take all of that group."""
    found = group.declared()[name]
    return option(found.default, found.kind, help or found.help, nullable=found.nullable)


@dataclass(frozen=True)
class Options:
    """A group of options, checked when it is made."""

    def __post_init__(self) -> None:
        self._set(vars(self))

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """As `dataclasses.replace`, but it checks only the changes: a list may be long."""
        require_known(changes, self.declared())
        other = copy.copy(self)
        other._set(changes)
        return other

    def is_set(self, name: str) -> bool:
        return not isinstance(getattr(self, name), UnsetInt | UnsetFloat)

    def _set(self, values: Mapping[str, Any]) -> None:
        declared = self.declared()
        vars(self).update({name: declared[name].check(value) for name, value in values.items()})
        self._check_together()

    def _check_together(self) -> None:
        """For what no option can check alone."""

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, Option]:
        return {each.name: Option(each.name, each.default, **each.metadata) for each in fields(cls)}

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Makes the group from those of `values` that belong to it."""
        return cls(**{name: values[name] for name in cls.declared() if name in values})


def by_name(groups: Iterable[type[Options]]) -> dict[str, Option]:
    return {name: each for group in groups for name, each in group.declared().items()}


def require_known(keywords: Iterable[str], known: Collection[str]) -> None:
    if strangers := [name for name in keywords if name not in known]:
        raise TypeError(unknown_option(min(strangers), known))


def unknown_option(name: str, known: Iterable[str]) -> str:
    guesses = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)
    return f"unknown option {name}" + (f"; did you mean {guesses[0]}?" if guesses else "")
