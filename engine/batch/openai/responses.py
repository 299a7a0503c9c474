"""A result as a line of OpenAI's batch output. Nothing in it is timed or random."""

import hashlib
import json
from typing import Any

from engine.batch.openai import responses_api
from engine.batch.openai.choices import chat_choice, text_choices
from engine.batch.openai.requests import CHAT, RESPONSES
from engine.batch.row import InputRow, RowId
from engine.outputs import Output, Result
from engine.text.detokenizer import Vocabulary

_FINISH_REASONS = {"stop": "stop", "length": "length", "repetition": "length"}


def response(row: InputRow, result: Result, model: str, vocabulary: Vocabulary) -> dict[str, Any]:
    """`vocabulary` is the engine's: a token's bytes and an echoed prompt are not in a result."""
    source = json.dumps([row.id, result.seed, result.prompt_token_ids, result.error])
    name = hashlib.blake2b(source.encode(), digest_size=16).hexdigest()
    # To OpenAI, an answer that was cut is no error: its finish_reason says so.
    if all(output.finish_reason != "error" for output in result.outputs):
        status = 200
        if row.endpoint == RESPONSES:
            body = responses_api.response_body(row, result, name, model)
        else:
            body = _completion(row, result, name, model, vocabulary)
    else:
        status, kind = (400, "invalid_request_error") if result.refused else (500, "server_error")
        message = f"{row.place}: {result.error}"
        body = {"error": {"message": message, "type": kind, "param": None, "code": None}}
    return {
        "id": f"batch_req_{name}",
        "custom_id": row.id,
        "response": {"status_code": status, "request_id": name, "body": body},
        "error": None,  # OpenAI keeps this for a request that got no response at all
        **({"extra": row.extra} if row.extra else {}),
    }


def openai_outline(record: dict[str, Any]) -> tuple[RowId, bool, list[str], int, int]:
    """Its custom_id, whether it failed, how its choices ended, and its counts of tokens."""
    body = record["response"]["body"]
    if record["response"]["status_code"] != 200:
        return record["custom_id"], True, [], 0, 0
    ends, usage = [output["finish_reason"] for output in openai_outputs(record)], body["usage"]
    read = usage["prompt_tokens" if "choices" in body else "input_tokens"]
    return record["custom_id"], False, ends, read, (usage["total_tokens"] - read) // len(ends)


def openai_outputs(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Its choices, with the keys of our own records."""
    body = record["response"]["body"]
    if record["response"]["status_code"] != 200:
        return [{"text": "", "finish_reason": "error", "error": body["error"]["message"]}]
    outputs = []
    for choice in body["choices"] if "choices" in body else [responses_api.choice_of(body)]:
        message = choice.get("message", {})
        outputs.append({"text": message.get("content") or ""} | message | choice)
    return outputs


def _completion(
    row: InputRow, result: Result, name: str, model: str, vocabulary: Vocabulary
) -> dict[str, Any]:
    if row.endpoint == CHAT:
        prefix, kind = "chatcmpl", "chat.completion"
        choices = [chat_choice(row, result, output, vocabulary) for output in result.outputs]
    else:
        prefix, kind, choices = "cmpl", "text_completion", text_choices(row, result, vocabulary)
        for choice, output in zip(choices, result.outputs, strict=True):
            if output.reasoning is not None:  # under a thinking_budget
                choice["reasoning"] = output.reasoning
    read = len(result.prompt_token_ids)
    written = sum(len(output.token_ids) for output in result.outputs)
    usage: dict[str, Any] = {"prompt_tokens": read, "completion_tokens": written}
    usage["total_tokens"] = read + written
    if thought := sum(output.reasoning_tokens for output in result.outputs):
        usage["completion_tokens_details"] = {"reasoning_tokens": thought}
    return {
        "id": f"{prefix}-{name}",
        "object": kind,
        "created": 0,
        "model": model,
        "choices": [
            {"index": output.index, **choice, **_ending(output)}
            for choice, output in zip(choices, result.outputs, strict=True)
        ],
        "usage": usage,
    }


def _ending(output: Output) -> dict[str, Any]:
    is_call = output.tool_calls and output.finish_reason == "stop"
    shares = {"label_probs": output.label_probs} if output.label_probs else {}
    return shares | {
        "finish_reason": "tool_calls" if is_call else _FINISH_REASONS[output.finish_reason]
    }
