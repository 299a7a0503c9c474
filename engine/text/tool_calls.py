"""Finds the calls of tools in a reply. Transformers parses each, and one that fails stays text."""

import hashlib
import json
from dataclasses import replace
from functools import cached_property
from typing import Any

import regex

from engine.options.sampling import SamplingParams
from engine.outputs import Output
from engine.text.detokenizer import Vocabulary

Form = dict[str, Any]  # the field `tool_calls` of one of Transformers' response templates

_NAME = r"(?P<name>[\w.-]+)"
_ID_LENGTH = 9  # Mistral's templates take no other


def _form(start: str, end: str, content: str = "json", **arguments: Any) -> Form:
    form: Form = {"open_pattern": start, "close_pattern": end, "content": content}
    if _NAME in start:  # in this shape, Transformers casts the arguments to their tool's types
        form["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    return form | {"content_args": arguments}


_CHANNEL, _RECIPIENT = r"<\|channel\|>\w+", rf" to=functions\.{_NAME}"
_PARAMETER = r"<parameter=[^>]+>(?s:.*?)</parameter>"
_FORMS = (
    _form(r"<tool_call>(?=\s*[{\[])", "</tool_call>"),  # Qwen, SmolLM, Granite
    _form(  # Qwen3.5. Transformers would pass over a broken parameter
        rf"<tool_call>\s*<function={_NAME}>(?=(?>\s*{_PARAMETER})*\s*</function>)",
        r"</function>\s*(?:</tool_call>|\Z)",
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    _form(  # Gemma 4
        rf"<\|tool_call>call:{_NAME}",
        r"<tool_call\|>",
        unquoted_keys=True,
        string_delims=[['<|"|>'] * 2],
    ),
    _form(  # gpt-oss
        rf"(?:<\|start\|>assistant)?(?:{_CHANNEL})?{_RECIPIENT}"
        rf"(?:{_CHANNEL})?\s*(?:<\|constrain\|>)?\w*<\|message\|>",
        r"<\|call\|>",
    ),
    _form(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"),  # Mistral
    _form(r"\[TOOL_CALLS\](?=\s*\[)", r"\Z"),  # its earlier models
    _form(r"\A\s*(?:<\|python_tag\|>)?(?=\{)", r"\Z"),  # Llama 3
)


class ToolCallParser:
    """A tokenizer's own response template comes before the forms that we know."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary

    @cached_property
    def _forms(self) -> "list[tuple[Form, regex.Pattern[str]]]":
        template = getattr(self._tokenizer, "response_template", None) or {}
        own = template.get("fields", {}).get("tool_calls")
        return [(form, _whole_call(form)) for form in ([own] if own else []) + [*_FORMS]]

    def parsed(self, output: Output, tools: list[Any], params: SamplingParams) -> Output:
        """With its calls moved from `text` to `tool_calls`. Their ids follow from the seed."""
        if params.constraint_name:  # the text must stay a match
            return replace(output, tool_calls=[])
        vocabulary, token_ids = self._vocabulary, output.token_ids[output.reasoning_tokens :]
        has_ended = output.finish_reason == "stop"
        if has_ended and token_ids and token_ids[-1] in vocabulary.specials:
            token_ids = token_ids[:-1]
        written = vocabulary.decode(token_ids)  # with the special tokens that `text` may lack
        endings = [""]
        if isinstance(stop := output.stop_reason, str):
            written = written.partition(stop)[0]
            if params.include_stop_str_in_output:  # it may be the tag that closes a call
                endings.insert(0, stop)
        found = max((self._calls(written + x, tools, has_ended) for x in endings), key=len)
        hidden = vocabulary.specials.intersection(token_ids if params.skip_special_tokens else ())

        text, calls = output.text, list[dict[str, Any]]()
        for span, functions in found:
            for token in hidden:
                span = span.replace(vocabulary.decode([token]), "")
            text = text.replace(span.strip(), "", 1).strip()
            for function in functions:
                digest = hashlib.blake2b(f"{params.seed} {len(calls)}".encode()).hexdigest()
                calls.append({"id": digest[:_ID_LENGTH], "type": "function", "function": function})
        return replace(output, text=text, tool_calls=calls)

    def _calls(
        self, written: str, tools: list[Any], has_ended: bool
    ) -> list[tuple[str, list[dict[str, str]]]]:
        """Those of the first form that finds any. A reply's own end closes a call, but no limit."""
        for form, pattern in self._forms:
            spans = [x[0] for x in pattern.finditer(written) if has_ended or x["unclosed"] is None]
            if calls := [(span, found) for span in spans if (found := _parse(span, form, tools))]:
                return calls
        return []


def _whole_call(form: Form) -> "regex.Pattern[str]":
    def pattern(side: str, default: str) -> str:
        given = form.get(side) or []
        literals = "|".join(map(regex.escape, [given] if isinstance(given, str) else given))
        return f"(?:{form.get(f'{side}_pattern') or literals or default})"

    start, end = pattern("open", r"\A"), pattern("close", "(?!)")
    return regex.compile(rf"{start}.*?(?:{end}|(?P<unclosed>\Z))", regex.DOTALL)


def _parse(span: str, form: Form, tools: list[Any]) -> list[dict[str, str]]:
    """Each function with its arguments as JSON text. Nothing unless all are among the tools."""
    from transformers.utils.chat_parsing import parse_response

    template = {"start_anchor": "\0", "fields": {"tool_calls": form | {"repeats": True}}}
    try:
        offered = {tool.get("function", tool).get("name") for tool in tools}
        found = parse_response(span, template, prefix="", tools=tools)["tool_calls"]
        calls = [call for each in found for call in (each if isinstance(each, list) else [each])]
        functions = [_function(call.get("function", call)) for call in calls]
        return functions if all(each["name"] in offered for each in functions) else []
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []


def _function(call: dict[str, Any]) -> dict[str, str]:
    if call.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError("another key may hold the arguments, which would be lost")
    arguments = call.get("arguments", call.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    text = json.dumps({**arguments}, ensure_ascii=False, allow_nan=False)
    return {"name": call["name"], "arguments": text}
