"""A result as a line of OpenAI's batch output. Nothing in it is timed or random."""

import hashlib
import json
from typing import Any

from engine.batch.openai.choices import chat_choice, text_choices
from engine.batch.openai.requests import CHAT
from engine.batch.row import InputRow, RowId
from engine.outputs import Result
from engine.text.detokenizer import Vocabulary

_FINISH_REASONS = {"stop": "stop", "length": "length", "repetition": "length"}


def response(row: InputRow, result: Result, model: str, vocabulary: Vocabulary) -> dict[str, Any]:
    """`vocabulary` is the engine's: a token's bytes and an echoed prompt are not in a result."""
    source = json.dumps([row.id, result.seed, result.prompt_token_ids, result.error])
    name = hashlib.blake2b(source.encode(), digest_size=16).hexdigest()
    # To OpenAI, an answer that was cut is no error: its finish_reason says so.
    if all(output.finish_reason != "error" for output in result.outputs):
        status, body = 200, _completion(row, result, name, model, vocabulary)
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
    ends = [choice["finish_reason"] for choice in body["choices"]]
    read, written = body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]
    return record["custom_id"], False, ends, read, written // len(ends)


def _completion(
    row: InputRow, result: Result, name: str, model: str, vocabulary: Vocabulary
) -> dict[str, Any]:
    if row.endpoint == CHAT:
        prefix, kind = "chatcmpl", "chat.completion"
        choices = [chat_choice(row, result, output, vocabulary) for output in result.outputs]
    else:
        prefix, kind, choices = "cmpl", "text_completion", text_choices(row, result, vocabulary)
    read = len(result.prompt_token_ids)
    written = sum(len(output.token_ids) for output in result.outputs)
    return {
        "id": f"{prefix}-{name}",
        "object": kind,
        "created": 0,
        "model": model,
        "choices": [
            {"index": index, **choice, "finish_reason": _FINISH_REASONS[output.finish_reason]}
            for index, (choice, output) in enumerate(zip(choices, result.outputs, strict=True))
        ],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        },
    }
