"""Text in, text out."""

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike, fspath
from typing import Any

from engine.chat import Conversation
from engine.core import Engine
from engine.errors import InputError
from engine.options.engine import EngineOptions
from engine.options.sampling import SamplingParams
from engine.plan import Plan
from engine.request import Request
from engine.results import Result, Stats

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Iterable[SamplingParams] | None


class LLM:
    """A loaded model. `model` is a hub name or a folder; docs/options.md lists the keywords.

    A bad request does not raise: its result has `error`, and the other requests go on.
    """

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        plan = Plan(EngineOptions(model=fspath(model), **options))
        self._engine = Engine(plan)
        self.tokenizer = plan.target.tokenizer
        self.max_model_len = plan.context

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None
    ) -> list[Result]:
        """A result for each prompt, under one SamplingParams or one each."""
        return self._run(_several(prompts, part=numbers.Integral), sampling_params)

    def chat(
        self, conversations: Messages | Iterable[Messages], sampling_params: Params = None
    ) -> list[Result]:
        """The assistant's next message in each conversation."""
        chats = [Conversation(messages) for messages in _several(conversations, part=Mapping)]
        return self._run(chats, sampling_params)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> Iterator[str]:
        """Pieces that join to the text of `generate`. A failed request raises ValueError."""
        params = sampling_params or SamplingParams()
        if params.n != 1:
            raise InputError(f"stream takes n=1, not n={params.n}")
        return self._pieces(self._engine.requests.build(prompt, params))

    def _pieces(self, request: Request) -> Iterator[str]:
        for sequence in request.sequences:
            yield from self._engine.pieces(sequence)
        if error := request.result().error:
            raise InputError(error)

    def _run(self, prompts: Sequence[object], params: Params) -> list[Result]:
        params = SamplingParams() if params is None else params
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else list(params)
        if not all(isinstance(one, SamplingParams) for one in each):
            raise TypeError("sampling_params must be a SamplingParams, or a list of them")
        if len(each) != len(prompts):
            raise InputError(f"there are {len(prompts)} prompts, but {len(each)} SamplingParams")
        return list(self._engine.results(map(self._engine.requests.build, prompts, each)))


def _several(given: Any, part: type) -> list[object]:
    """`given` as a list of requests. A list whose items are all parts of a request is one."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    listed = list(given)
    return [listed] if listed and all(isinstance(each, part) for each in listed) else listed
