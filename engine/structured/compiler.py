"""From a schema, a regex or choices to a matcher at the start of its text."""

import json
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from engine.errors import InputError
from engine.structured import sandbox
from engine.structured.constraint import error_message
from engine.structured.schema_check import keep_enforced
from engine.structured.schema_rewrite import narrow
from engine.structured.subschemas import Parts
from engine.structured.token_table import TokenTable

# As json.dumps writes it. Given free whitespace, a model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# The defaults fail midway through an object of 500 optional properties.
_LIMITS = LLParserLimits(max_items_in_row=25_000, step_max_items=500_000, verbose_errors=False)
_HARMLESS = 1000  # characters: a shorter grammar is compiled with no sandbox


def compile_constraint(
    constraint_name: str, value: Any, tokens: TokenTable, forces_tokens: bool
) -> Any:
    """With `forces_tokens`, text that is fixed has one spelling in tokens, and else any."""
    try:
        start = _RULES[constraint_name](value)
        start.encode()
    except UnicodeEncodeError:
        raise InputError("it is not valid Unicode") from None
    options = json.dumps({"no_forcing": not forces_tokens})
    grammar = LLMatcher.grammar_from_lark(f"%llguidance {options}\n{start}")
    if len(start) > _HARMLESS and constraint_name != "choices" and not sandbox.survives(grammar):
        raise InputError("it is too complex to compile")
    matcher = LLMatcher(tokens.for_matcher, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # an empty language, or one too costly, shows only here
    if matcher.is_error():
        raise InputError(error_message(matcher))
    if warnings := matcher.get_grammar_warnings():
        raise InputError(warnings[0])
    return matcher


def _schema_rule(text: str) -> str:
    schema = json.loads(text)
    parts = Parts(schema)
    keep_enforced(parts)
    narrow(parts)
    schema["x-guidance"] = _LAYOUT
    return f"start: %json {json.dumps(schema, ensure_ascii=False)}"


def _regex_rule(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # regex_to_lark would drop it
        raise InputError("bad regex: it ends in a lone backslash")
    return f"start: /{regex_to_lark(regex, 'dw')}/"  # \d and \w are ASCII, as in a schema


def _choices_rule(choices: tuple[str, ...]) -> str:
    quoted = (json.dumps(choice, ensure_ascii=False) for choice in choices)
    # Lark's strings are JSON's, but for a raw DEL.
    return "start: CHOICE\nCHOICE: " + " | ".join(quoted).replace("\x7f", "\\u007f")


_RULES: dict[str, Callable[[Any], str]] = {
    "json_schema": _schema_rule,
    "regex": _regex_rule,
    "choices": _choices_rule,
}
