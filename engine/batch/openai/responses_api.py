"""/v1/responses: a body as the chat that means the same, and a result as a Response."""

import reprlib
from typing import Any

from engine.batch.row import InputRow
from engine.errors import InputError
from engine.outputs import Result
from engine.text.messages import Conversation

_TEXT_PARTS = ("input_text", "output_text")
# What cannot be honoured, to the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("previous_response_id", "conversation", "prompt", "messages"), ()),
    **dict.fromkeys(("max_tool_calls", "response_format"), ()),
    "background": (False,),
    "include": ([],),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
    "n": (1,),
}


def as_chat(body: dict[str, Any]) -> dict[str, Any]:
    """What it does not know stays in the body, for the chat's reader to refuse."""
    chat: dict[str, Any] = body | {"n": 1, "logprobs": False}
    chat["messages"] = _messages(chat.pop("input", None))
    if (instructions := chat.pop("instructions", None)) is not None:
        chat["messages"].insert(0, {"role": "system", "content": instructions})
    if "max_output_tokens" in chat:
        chat["max_tokens"] = chat.pop("max_output_tokens")
    text = _fields(chat.pop("text", {}), "text", ("format", "verbosity"))
    reasoning = _fields(chat.pop("reasoning", {}), "reasoning", ("effort", "summary"))
    chat |= {"verbosity": text.get("verbosity"), "reasoning_effort": reasoning.get("effort")}
    match text.get("format"):
        case {"type": "json_schema", **wrapper}:
            chat["response_format"] = {"type": "json_schema", "json_schema": wrapper}
        case other:
            chat["response_format"] = other
    if isinstance(chat.get("tools"), list):
        chat["tools"] = [*map(_nested_tool, chat["tools"])]
    return chat


def response_body(row: InputRow, result: Result, name: str, model: str) -> dict[str, Any]:
    (output,) = result.outputs
    is_whole = output.finish_reason == "stop"
    status, items = "completed" if is_whole else "incomplete", list[dict[str, Any]]()
    if output.reasoning is not None:
        content = [{"type": "reasoning_text", "text": output.reasoning}]
        items.append({"type": "reasoning", "id": f"rs_{name}", "summary": [], "content": content})
    if output.text or not output.tool_calls:
        part = {"type": "output_text", "text": output.text, "annotations": []}
        message = {"type": "message", "id": f"msg_{name}", "role": "assistant", "status": status}
        shares = {"label_probs": output.label_probs} if output.label_probs else {}
        items.append(message | {"content": [part]} | shares)
    for call in output.tool_calls or ():
        ids = {"id": f"fc_{call['id']}", "call_id": call["id"]}
        items.append({"type": "function_call", **ids, **call["function"], "status": "completed"})
    tools = row.prompt.options.offered_tools if isinstance(row.prompt, Conversation) else None
    read, written = len(result.prompt_token_ids), len(output.token_ids)
    return {
        "id": f"resp_{name}",
        "object": "response",
        "created_at": 0,
        "model": model,
        "status": status,
        "error": None,
        "incomplete_details": None if is_whole else {"reason": "max_output_tokens"},
        "output": items,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [*map(_flat_tool, tools or ())],
        "usage": {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
            "total_tokens": read + written,
        },
    }


def choice_of(body: dict[str, Any]) -> dict[str, Any]:
    """A Response's one output, as a chat's choice."""
    message: dict[str, Any] = {"content": ""}
    choice = {
        "message": message,
        "finish_reason": "length" if body["incomplete_details"] else "stop",
    }
    for item in body["output"]:
        if item["type"] == "function_call":
            message.setdefault("tool_calls", []).append(_nested_call(item))
        else:
            name = "reasoning" if item["type"] == "reasoning" else "content"
            message[name] = item["content"][0]["text"]
            choice |= {key: item[key] for key in item.keys() & {"label_probs"}}
    return choice


def _messages(given: object) -> list[Any]:
    """Calls join the assistant's message before them. An earlier thought is not shown again."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not (isinstance(given, list) and given):
        raise InputError(f"input must be text or a list of items, not {reprlib.repr(given)}")
    messages: list[dict[str, Any]] = []
    for number, item in enumerate(given, 1):
        match item.get("type", "message") if isinstance(item, dict) else None:
            case "message":
                messages.append({"role": item.get("role"), "content": _parts(item.get("content"))})
            case "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                messages[-1].setdefault("tool_calls", []).append(_nested_call(item))
            case "function_call_output":
                content, call_id = _parts(item.get("output")), item.get("call_id")
                messages.append({"role": "tool", "content": content, "tool_call_id": call_id})
            case "reasoning":
                pass
            case _:
                raise InputError(
                    f"item {number} of input must be a message, a function_call or its output, "
                    f"not {reprlib.repr(item)}"
                )
    return messages


def _parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    return [
        part | {"type": "text"}
        if isinstance(part, dict) and part.get("type") in _TEXT_PARTS
        else part
        for part in content
    ]


def _nested_call(item: dict[str, Any]) -> dict[str, Any]:
    function = {"name": item.get("name"), "arguments": item.get("arguments")}
    return {"id": item.get("call_id"), "type": "function", "function": function}


def _nested_tool(tool: object) -> dict[str, Any]:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        raise InputError(f"each of tools must have the type function, not {reprlib.repr(tool)}")
    function = {name: value for name, value in tool.items() if name != "type"}
    return {"type": "function", "function": function.get("function", function)}


def _flat_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    return {"parameters": None, "strict": None} | function | {"type": "function"}


def _fields(given: object, name: str, known: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InputError(f"{name} must be an object, not {reprlib.repr(given)}")
    for key, value in given.items():
        if key not in known and value is not None:
            raise InputError(f"{name}.{key[:80]} is not supported")
    return given
