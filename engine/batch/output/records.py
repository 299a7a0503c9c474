"""A result as a line of JSON. With no time or draft figure, equal logits give equal bytes."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from engine.batch.openai.responses import openai_outline, openai_outputs, response
from engine.batch.row import InputRow, RowId
from engine.batch.strict_json import finite_logprob
from engine.outputs import Logprobs, Output, Result
from engine.text.detokenizer import Vocabulary

RECORD_START = b'{"id": '
RESULT_COPIES = 3  # in memory: a result, its record as objects, and that as text

# Some readers take the first three for line ends, and UTF-8 cannot hold a lone surrogate.
_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


class Outline(NamedTuple):
    id: RowId
    failed: bool
    finish_reasons: list[str]
    prompt_tokens: int
    output_tokens: int  # of its longest sample; OpenAI's shape gives only their mean

    def is_cut_by(self, context: int) -> str | None:
        """The limit that one of its samples reached, if any did."""
        if "length" not in self.finish_reasons:
            return None
        return "the context" if self.prompt_tokens + self.output_tokens >= context else "max_tokens"


class Record(NamedTuple):
    line: bytes
    outline: Outline

    @classmethod
    def of(cls, row: InputRow, result: Result, model: str, vocabulary: Vocabulary) -> Self:
        fields = response(row, result, model, vocabulary) if row.endpoint else _fields(row, result)
        text = json.dumps(fields, ensure_ascii=False, allow_nan=False)
        text = _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
        return cls(text.encode() + b"\n", _outline(fields))

    @classmethod
    def parse(cls, line: bytes) -> Self:
        """One that an earlier run wrote."""
        return cls(line, _outline(json.loads(line.decode())))


def outputs_of(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Of a record of either shape, with our keys, and each with the row's error."""
    if "custom_id" in record:
        return openai_outputs(record)
    return [output | {"error": record["error"]} for output in record["outputs"]]


def _outline(record: dict[str, Any]) -> Outline:
    if "custom_id" in record:
        return Outline(*openai_outline(record))
    ends = [output["finish_reason"] for output in record["outputs"]]
    longest = max(len(output["token_ids"]) for output in record["outputs"])
    return Outline(
        record["id"], record["error"] is not None, ends, record["prompt_tokens"], longest
    )


def _fields(row: InputRow, result: Result) -> dict[str, Any]:
    return {
        "id": row.id,
        "seed": result.seed,
        "outputs": [_output(row, output) for output in result.outputs],
        "prompt_tokens": len(result.prompt_token_ids),
        "prompt_logprobs": _positions(result.prompt_logprobs),
        "error": result.error and f"{row.place}: {result.error}",
        "extra": row.extra,
    }


def _output(row: InputRow, output: Output) -> dict[str, Any]:
    """A key that its request could not fill is left out."""
    fields = {
        "text": output.text,
        "token_ids": output.token_ids,
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
        "logprobs": _positions(output.logprobs),
    }
    others = {"reasoning": output.reasoning, "tool_calls": output.tool_calls}
    shares = {"label_probs": output.label_probs} if row.params.labels else {}
    return fields | {name: each for name, each in others.items() if each is not None} | shares


def _positions(positions: Sequence[Logprobs | None] | None) -> list[Any] | None:
    return None if positions is None else [each and _entries(each) for each in positions]


def _entries(logprobs: Logprobs) -> list[dict[str, Any]]:
    return [
        {"token_id": token_id, **entry._asdict(), "logprob": finite_logprob(entry.logprob)}
        for token_id, entry in logprobs.items()
    ]
