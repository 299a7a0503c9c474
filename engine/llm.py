"""Text in, text out."""

import itertools
import numbers
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self
from weakref import WeakSet

from engine.console import progress_bar
from engine.errors import InputError
from engine.options.chat import ChatOptions
from engine.options.engine import EngineOptions
from engine.options.sampling import SamplingParams
from engine.options.seeds import request_seeds
from engine.options.vllm import without_vllm_keywords
from engine.outputs import Result, Stats
from engine.runtime.config import EngineConfig
from engine.runtime.engine import Engine
from engine.runtime.request import Request
from engine.system.memory import return_unused_memory
from engine.text.messages import Conversation, is_message

Prompt = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Any]  # mappings, or an SDK's message objects
Params = SamplingParams | Iterable[SamplingParams] | None

_CLOSED = "this LLM is closed"


class LLM:
    """A loaded model. `model` is a hub name or a folder; docs/options.md lists the keywords.
    `seed` gives each request that has none a seed of its own, by its place in the order of calls.

    A bad request does not raise: its result has `error`, and the other requests go on.
    Threads take turns: a whole call at a time, or one piece of a stream.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._seeds = request_seeds(SamplingParams(seed=options.pop("seed", None)).seed)
        self._request_ids = itertools.count()
        options = _not_sampling(without_vllm_keywords(options))
        self._chat_options = ChatOptions.pick(options)
        own = {name: options[name] for name in options.keys() - vars(self._chat_options).keys()}
        config = EngineConfig(EngineOptions().changed(own | {"model": os.fspath(model)}))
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

    def get_tokenizer(self) -> Any:
        return self.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """With the settings of the model's generation config."""
        return SamplingParams.pick(self._engine.requests.model_defaults)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt] | None = None,
        sampling_params: Params = None,
        use_tqdm: bool | None = None,
        **others: Any,
    ) -> list[Result]:
        """A result for each prompt, under one SamplingParams or one each."""
        if strangers := without_vllm_keywords(others):
            raise TypeError(f"generate takes no {min(strangers)}; see SamplingParams and chat")
        return self._run(_several(prompts, _is_token_id), sampling_params, use_tqdm)

    def chat(
        self,
        conversations: Messages | Iterable[Messages] | None = None,
        sampling_params: Params = None,
        use_tqdm: bool | None = None,
        *,
        messages: Messages | Iterable[Messages] | None = None,
        **options: Any,
    ) -> list[Result]:
        """The assistant's next message in each conversation, which vLLM calls `messages`.

        `options` are the chat options, such as `chat_template_kwargs`, `tools`, `chat_template`
        and `continue_final_message`.
        """
        if conversations is not None and messages is not None:
            raise TypeError("chat takes conversations or messages, and not both")
        given = _several(conversations if messages is None else messages, is_message)
        own = self._chat_options.overridden(_not_sampling(without_vllm_keywords(options)))
        return self._run([Conversation(x, None, own) for x in given], sampling_params, use_tqdm)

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
            given = Conversation(given, None, self._chat_options.overridden(_not_sampling(options)))
        elif options:
            raise TypeError(f"{min(options)} goes with messages, and not with a plain prompt")
        params = SamplingParams() if sampling_params is None else sampling_params
        if not isinstance(params, SamplingParams):
            raise TypeError("sampling_params must be a SamplingParams")
        if params.n != 1:
            raise InputError(f"stream takes n=1, not n={params.n}")
        with self._turn:
            self._engine.requests.encoder.begin_call()
            request = self._request(given, params)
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

    def _run(
        self, prompts: Sequence[object], params: Params, use_tqdm: bool | None
    ) -> list[Result]:
        params = SamplingParams() if params is None else params
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else list(params)
        if not all(isinstance(one, SamplingParams) for one in each):
            raise TypeError("sampling_params must be a SamplingParams, or a list of them")
        if len(each) != len(prompts):
            raise InputError(f"there are {len(prompts)} prompts, but {len(each)} SamplingParams")
        with self._turn, progress_bar(len(prompts), use_tqdm) as advance:
            self._engine.requests.encoder.begin_call()
            requests = map(self._request, prompts, each)
            results = self._engine.results(requests, are_kept=True, on_finish=advance)
            return [*map(self._named, results, prompts)]

    def _request(self, prompt: object, params: SamplingParams) -> Request:
        seed = next(self._seeds) if params.seed is None else params.seed
        return self._engine.requests.build(prompt, params.changed({"seed": seed}))

    def _named(self, result: Result, prompt: object) -> Result:
        text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
        if isinstance(prompt, Conversation) and result.prompt_token_ids:
            text = self._engine.requests.vocabulary.decode(result.prompt_token_ids)
        shown = text if isinstance(text, str) else None
        return replace(result, prompt=shown, request_id=str(next(self._request_ids)))


def _not_sampling(options: dict[str, Any]) -> dict[str, Any]:
    if misplaced := options.keys() & SamplingParams.declared().keys():
        raise TypeError(f"{min(misplaced)} goes in SamplingParams")
    return options


def _is_token_id(value: object) -> bool:
    return isinstance(value, numbers.Integral)


def _several(given: Any, is_part: Callable[[object], bool]) -> list[object]:
    """`given` as a list of requests. A list whose items are all parts of a request is one."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    listed = list(given)
    return [listed] if listed and all(map(is_part, listed)) else listed
