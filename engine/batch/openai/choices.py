"""The text and logprobs of a choice, in the shape of each endpoint."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from engine.batch.row import InputRow
from engine.batch.strict_json import finite_logprob
from engine.outputs import Logprobs, Output, Result
from engine.text.detokenizer import Detokenizer, Vocabulary


def chat_choice(
    row: InputRow, result: Result, output: Output, vocabulary: Vocabulary
) -> dict[str, Any]:
    """Its logprobs are those of the content: a thought, an end token or a stop string has none."""
    message: dict[str, Any] = {"role": "assistant", "content": output.text, "refusal": None}
    if output.reasoning is not None:
        message["reasoning"] = output.reasoning
    if output.tool_calls:
        message |= {"content": output.text or None, "tool_calls": output.tool_calls}
    if output.logprobs is None:
        return {"message": message, "logprobs": None}

    def entry(token: int, position: Logprobs) -> dict[str, Any]:
        raw = vocabulary.token_bytes(token)
        logprob = finite_logprob(position[token].logprob)
        return {"token": _label(token, vocabulary), "logprob": logprob, "bytes": list(raw)}

    hidden = vocabulary.specials if row.params.skip_special_tokens else ()
    start, content = output.reasoning_tokens, []
    answer = replace(output, token_ids=output.token_ids[start:])
    offsets = _output_offsets(row, result, answer, vocabulary)
    for token, position, offset in zip(
        answer.token_ids, output.logprobs[start:], offsets, strict=True
    ):
        if offset < len(output.text) and token not in hidden:
            best = _by_rank(position)[: row.params.logprobs]
            top = [entry(each, position) for each in best]
            content.append({**entry(token, position), "top_logprobs": top})
    return {"message": message, "logprobs": {"content": content, "refusal": None}}


def text_choices(row: InputRow, result: Result, vocabulary: Vocabulary) -> list[dict[str, Any]]:
    """Their logprobs cover every token, since scoring scripts count back from the last."""
    if not row.echo and row.params.logprobs is None:
        return [{"text": output.text, "logprobs": None} for output in result.outputs]
    prompt, prompt_offsets = _prompt_text(row, result, vocabulary)
    choices = []
    for output in result.outputs:
        logprobs = None
        if output.logprobs is not None:
            tokens, positions = output.token_ids, list[Logprobs | None](output.logprobs)
            offsets = [len(prompt) + at for at in _output_offsets(row, result, output, vocabulary)]
            if result.prompt_logprobs is not None:
                tokens, offsets = result.prompt_token_ids + tokens, prompt_offsets + offsets
                positions = result.prompt_logprobs + positions
            logprobs = _legacy_logprobs(tokens, positions, vocabulary) | {"text_offset": offsets}
        choices.append({"text": (prompt if row.echo else "") + output.text, "logprobs": logprobs})
    return choices


def _legacy_logprobs(
    tokens: list[int], positions: list[Logprobs | None], vocabulary: Vocabulary
) -> dict[str, Any]:
    def by_label(position: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token in _by_rank(position):  # of two tokens that read alike, the likelier stays
            top.setdefault(_label(token, vocabulary), finite_logprob(position[token].logprob))
        return top

    return {
        "tokens": [_label(token, vocabulary) for token in tokens],
        "token_logprobs": [
            position and finite_logprob(position[token].logprob)
            for token, position in zip(tokens, positions, strict=True)
        ],
        "top_logprobs": [position and by_label(position) for position in positions],
    }


def _by_rank(position: Logprobs) -> list[int]:
    return sorted(position, key=lambda token: position[token].rank)


def _label(token: int, vocabulary: Vocabulary) -> str:
    """Parts of characters would all read as U+FFFD, and could not be keys."""
    if not vocabulary.has_text:
        return f"token_id:{token}"
    raw = vocabulary.token_bytes(token)
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _prompt_text(row: InputRow, result: Result, vocabulary: Vocabulary) -> tuple[str, list[int]]:
    """The prompt as it was given, and where in it each token starts."""
    ids = result.prompt_token_ids
    decoded = vocabulary.decode(ids)
    prompt = row.prompt if isinstance(row.prompt, str) else decoded
    added = max(len(decoded) - len(prompt), 0)  # by the tokenizer, as a BOS is
    offsets = _offsets(ids, Detokenizer(vocabulary, [], skip_special=False), vocabulary)
    return prompt, [max(offset - added, 0) for offset in offsets]


def _output_offsets(
    row: InputRow, result: Result, output: Output, vocabulary: Vocabulary
) -> list[int]:
    """A token that a stop left out of the text starts at its end."""
    text = Detokenizer(vocabulary, result.prompt_token_ids, row.params.skip_special_tokens)
    return [min(at, len(output.text)) for at in _offsets(output.token_ids, text, vocabulary)]


def _offsets(tokens: list[int], text: Detokenizer, vocabulary: Vocabulary) -> Iterator[int]:
    """The character at which each token starts."""
    end = 0
    for token in tokens:
        piece = text.push(token)  # may start with broken characters that were held back
        end += len(piece)
        yield end - min(len(piece), len(vocabulary.spell(token) or ""))
