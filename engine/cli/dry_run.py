"""--dry-run: what a job would do, from the tokenizer alone."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from engine.batch.row import InputRow
from engine.batch.worker import request_for
from engine.console import counted
from engine.runtime.request_builder import RequestBuilder


def report(rows: Iterable[InputRow], builder: RequestBuilder) -> Iterator[str]:
    count = failing = cramped = prompt_tokens = longest = most_output = 0
    shown: list[str] = []
    for row in rows:
        count += 1
        request = request_for(replace(row, params=row.params.changed({"n": 1})), builder)
        if request.refusal:
            failing += 1
            yield f"{row.place} (id {row.id!r:.80}): {request.refusal}"
            continue
        ids, room = request.prompt_ids, request.limit.tokens
        prompt_tokens, longest = prompt_tokens + len(ids), max(longest, len(ids))
        most_output += room * row.params.n
        cramped += room < (row.params.token_limit(row.is_chat) or 0)
        if not shown:
            text = builder.vocabulary.decode(ids) if builder.vocabulary.has_text else str(ids)
            shown = [f"--- {row.place}, as the model will see it ({len(ids)} tokens)", text, "---"]
    yield from shown
    yield f"{counted(count, 'row')}, of which {failing} would fail"
    context = builder.capacity.context
    yield f"{prompt_tokens} prompt tokens; the longest has {longest}, of {context} possible"
    yield f"{most_output} generated tokens at most"
    if cramped:
        yield f"less room than max_tokens is left by {counted(cramped, 'prompt')}"
