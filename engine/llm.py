"""Text in, text out."""

import numbers
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self
from weakref import WeakSet

from engine.errors import InputError
from engine.options.chat import ChatOptions
from engine.options.engine import EngineOptions
from engine.options.sampling import SamplingParams
from engine.outputs import Result, Stats
from engine.runtime.config import EngineConfig
from engine.runtime.engine import Engine
from engine.runtime.request import Request
from engine.system.memory import return_unused_memory
from engine.text.messages import Conversation, is_message

Prompt = str | Sequence[int]
Messages = Sequence[Any]  # mappings, or an SDK's message objects
Params = SamplingParams | Iterable[SamplingParams] | None

_CLOSED = "this LLM is closed"


class LLM:
    """A loaded model. `model` is a hub name or a folder; docs/options.md lists the keywords.

    A bad request does not raise: its result has `error`, and the other requests go on.
    Threads take turns: a whole call at a time, or one piece of a stream.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._chat_options = ChatOptions.pick(options)
        own = {name: options[name] for name in options.keys() - vars(self._chat_options).keys()}
        config = EngineConfig(EngineOptions(model=os.fspath(model), **own))
        self._loaded: Engine | None = Engine(config)
        self._stats = self._loaded.stats
        self._turn = threading.RLock()  # the collector may close a stream in the middle of a call
        # A fork takes its turn too, so that its child never finds another thread's step half done.
        take, give = self._turn.acquire, self._turn.release
        os.register_at_fork(before=take, after_in_parent=give, after_in_child=give)
        self._streams: WeakSet[Generator[str, None, None]] = WeakSet()
        self.tokenizer = config.target.tokenizer
        self.max_model_len = config.context

    @property
    def stats(self) -> Stats:
        return self._stats

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None
    ) -> list[Result]:
        """A result for each prompt, under one SamplingParams or one each."""
        return self._run(_several(prompts, _is_token_id), sampling_params)

    def chat(
        self,
        conversations: Messages | Iterable[Messages],
        sampling_params: Params = None,
        **options: Any,
    ) -> list[Result]:
        """The assistant's next message in each conversation. `options` are the chat options, such
        as `chat_template_kwargs`, `tools`, `chat_template` and `continue_final_message`."""
        own = self._chat_options.overridden(options)
        chats = [Conversation(each, None, own) for each in _several(conversations, is_message)]
        return self._run(chats, sampling_params)

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """Pieces that join to the text of `generate`, or of `chat` if the prompt is messages.

        A failed request raises ValueError.
        """
        given: object = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(given, list | tuple) and any(map(is_message, given)):
            given = Conversation(given, None, self._chat_options.overridden(options))
        elif options:
            raise TypeError(f"{min(options)} goes with messages, and not with a plain prompt")
        params = SamplingParams() if sampling_params is None else sampling_params
        if not isinstance(params, SamplingParams):
            raise TypeError("sampling_params must be a SamplingParams")
        if params.n != 1:
            raise InputError(f"stream takes n=1, not n={params.n}")
        with self._turn:
            self._engine.requests.encoder.begin_call()
            request = self._engine.requests.build(given, params)
            steps = self._engine.pieces(request)
            self._streams.add(steps)
        return self._in_turns(steps, request)

    def close(self) -> None:
        """Frees the weights and the cache, whoever still refers to this LLM or to its streams."""
        with self._turn:
            for steps in list(self._streams):
                steps.close()
            self._loaded = None
        return_unused_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        if self._loaded is None:
            raise InputError(_CLOSED)
        return self._loaded

    def _in_turns(self, steps: Generator[str, None, None], request: Request) -> Iterator[str]:
        """The lock is never held while the reader has a piece."""
        try:
            while True:
                with self._turn:
                    if self._loaded is None:  # or its text would seem to have ended
                        raise InputError(_CLOSED)
                    piece = next(steps, None)
                if piece is None:
                    break
                yield piece
        finally:
            with self._turn:
                steps.close()
        if error := request.result().error:  # here, where a traceback holds no engine
            raise InputError(error)

    def _run(self, prompts: Sequence[object], params: Params) -> list[Result]:
        params = SamplingParams() if params is None else params
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else list(params)
        if not all(isinstance(one, SamplingParams) for one in each):
            raise TypeError("sampling_params must be a SamplingParams, or a list of them")
        if len(each) != len(prompts):
            raise InputError(f"there are {len(prompts)} prompts, but {len(each)} SamplingParams")
        with self._turn:
            self._engine.requests.encoder.begin_call()
            requests = map(self._engine.requests.build, prompts, each)
            return list(self._engine.results(requests, are_kept=True))


def _is_token_id(value: object) -> bool:
    return isinstance(value, numbers.Integral)


def _several(given: Any, is_part: Callable[[object], bool]) -> list[object]:
    """`given` as a list of requests. A list whose items are all parts of a request is one."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    listed = list(given)
    return [listed] if listed and all(map(is_part, listed)) else listed
