"""Reads options from files: a YAML config, or the file that one value names.

An option's kind decides what its text means. YAML's own guesses would make `1e-5` a string and
`no` a boolean, so the file is only composed into nodes.
"""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from engine.errors import InputError, one_line, restated
from engine.options.declare import Option, unknown_option
from engine.options.json_kinds import MAX_CHARACTERS
from engine.options.kinds import boolean

MAX_BYTES = 2**20
_NUMBER_OR_BOOLEAN = r"(?ai)true|false|-?(0|[1-9]\d{,400})(\.\d+)?(e[-+]?\d+)?"


def read_config(path: str, options: Mapping[str, Option], files: list[str]) -> dict[str, Any]:
    """The checked values that the file sets, by option name. `files` gains each that is read."""
    files.append(path)
    values: dict[str, Any] = {}
    for key, node in _entries(path):
        try:
            spelled = _text(key)
            name = spelled.replace("-", "_")
            if name not in options:
                raise InputError(unknown_option(spelled, options))
            if name in values:
                raise InputError(f"{name} is set twice")
            option = options[name]
            _check_expansion(node)
            values[name] = checked(option, _value(node, option), files)
        except (InputError, RecursionError) as error:
            cause = error if isinstance(error, InputError) else "nested too deeply"
            raise InputError(f"{path}, line {key.start_mark.line + 1}: {cause}") from None
    return values


def checked(option: Option, value: Any, files: list[str]) -> Any:
    """A flag or a config may name the file of a schema, tools or a template. A row never does."""
    if not (isinstance(value, str) and option.kind.names_file(value)):
        return option.check(value)
    files.append(value)
    try:
        with open(value, "rb") as file:
            data = file.read(4 * MAX_CHARACTERS + 1)
    except (OSError, ValueError) as error:
        what = "JSON" if option.kind.stores is object else "a Jinja template"
        cause = f"nor a file that opens: {value[:200]}: {getattr(error, 'strerror', error)}"
        raise InputError(f"{option.name} is neither {what} {cause}") from None
    if len(data) > 4 * MAX_CHARACTERS:
        raise InputError(f"{value}: {option.name} may hold {MAX_CHARACTERS:,} characters at most")
    try:
        with restated(f"{value}: "):
            return option.check(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        cause = f"not valid {error.encoding}; save it as UTF-8"
        raise InputError(f"{value}, line {line}: {cause}") from None


def _entries(path: str) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    with Path(path).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: a config file may hold {MAX_BYTES:,} bytes at most")
    try:
        root = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # An unclosed bracket or quote is noticed at the end of the file, but opens at the context.
        is_unclosed = re.search("flow|quoted", str(error.context))
        mark = error.context_mark if is_unclosed else error.problem_mark
        place = f"{path}, line {mark.line + 1}" if mark else path
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        raise InputError(f"{place}: not valid YAML: {cause}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not YAML in UTF-8 or UTF-16: {one_line(error)}") from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply") from None
    if isinstance(root, yaml.MappingNode):
        yield from root.value
    elif root is not None and not _is_null(root):
        line = root.start_mark.line + 1
        raise InputError(f"{path}, line {line}: expected lines of `option: value`")


def _check_expansion(root: yaml.Node) -> None:
    waiting, size = [root], 0
    while waiting:
        node = waiting.pop()
        size += len(node.value)
        if size > MAX_BYTES:
            raise InputError(f"its aliases expand to more than {MAX_BYTES:,} bytes")
        if isinstance(node, yaml.MappingNode):
            waiting += chain.from_iterable(node.value)
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value


def _value(node: yaml.Node, option: Option) -> Any:
    kind = option.kind
    if _is_null(node):
        return None
    if isinstance(node, yaml.SequenceNode) and kind.stores is tuple:
        return [kind.parse(_text(item)) for item in node.value]
    if isinstance(node, yaml.MappingNode) and kind.stores is dict and kind.item:
        entries = {_text(key): kind.item.parse(_text(item)) for key, item in node.value}
        if len(entries) < len(node.value):
            raise InputError("a token id is set twice")
        return entries
    if not isinstance(node, yaml.ScalarNode) and kind.stores is object:
        # To a template, the text "no" would be true.
        return _as_json(node, has_flags=option.name == "chat_template_kwargs")
    return kind.parse(_text(node))


def _as_json(node: yaml.Node, has_flags: bool) -> Any:
    """Only what JSON reads as a number or a boolean is one, so `no` and `007` stay text."""
    if isinstance(node, yaml.SequenceNode):
        return [_as_json(item, has_flags) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        fields = {}
        for key, item in node.value:
            line = key.start_mark.line + 1
            if key.tag == "tag:yaml.org,2002:merge":
                raise InputError(f"the merge key of line {line} is not supported; use allOf")
            if _text(key) in fields:
                raise InputError(f"the key {key.value!r} is set again in line {line}")
            fields[key.value] = _as_json(item, has_flags)
        return fields
    assert isinstance(node, yaml.ScalarNode)
    if _is_null(node):
        return None
    if has_flags and node.tag == "tag:yaml.org,2002:bool":
        return boolean().parse(node.value)
    if node.style is None and re.fullmatch(_NUMBER_OR_BOOLEAN, node.value):
        return json.loads(node.value.lower())
    return node.value


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        found = "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"
        raise InputError(f"expected a single value, not {found}; put text in quotes")
    return str(node.value)
