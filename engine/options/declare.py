"""An option is a dataclass field. Its keyword, flag, YAML key and row field follow from that."""

import difflib
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from engine.errors import InputError
from engine.options.kinds import Kind


class Unset:
    """Marks a default that the model or the kind of request may replace.

    It is still the plain number to whoever reads it, and keeps its mark through copies.
    """


class UnsetInt(Unset, int):
    pass


class UnsetFloat(Unset, float):
    pass


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    kind: Kind
    help: str
    nullable: bool

    def check(self, value: Any) -> Any:
        if value is None and self.nullable:
            return None
        if isinstance(value, Unset) and value == self.default:
            return self.default
        try:
            return self.kind.check(value)
        except ValueError as error:
            raise InputError(f"{self.name} {error}") from None


def option(default: Any, kind: Kind, help: str, *, nullable: bool = False) -> Any:
    """Declares a field of an `Options` class. None is legal where it is the default."""
    metadata = {"kind": kind, "help": help, "nullable": nullable or default is None}
    return field(default=default, metadata=metadata)


def borrowed(group: type["Options"], name: str, help: str | None = None) -> Any:
    """Another group's option, for a command that does not take all of that group."""
    (found,) = (each for each in group.declared() if each.name == name)
    return option(found.default, found.kind, help or found.help, nullable=found.nullable)


@dataclass(frozen=True)
class Options:
    """A group of options, checked when it is made."""

    def __post_init__(self) -> None:
        for declared in self.declared():
            object.__setattr__(self, declared.name, declared.check(getattr(self, declared.name)))

    def is_set(self, name: str) -> bool:
        """For an option whose default is `Unset`."""
        return not isinstance(getattr(self, name), Unset)

    @classmethod
    @functools.cache
    def declared(cls) -> tuple[Option, ...]:
        return tuple(Option(each.name, each.default, **each.metadata) for each in fields(cls))

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Makes the group from those of `values` that belong to it."""
        return cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})


def by_name(groups: Iterable[type[Options]]) -> dict[str, Option]:
    return {each.name: each for group in groups for each in group.declared()}


def unknown_option(name: str, known: Iterable[str]) -> str:
    guesses = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)
    return f"unknown option {name}" + (f"; did you mean {guesses[0]}?" if guesses else "")
