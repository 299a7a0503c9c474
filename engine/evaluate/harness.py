"""Importing this gives lm-evaluation-harness the model `tokenrace`. It needs the `eval` extra.

Texts are split, cut and decoded as the harness's `hf` model does it, so that the metrics agree.
"""

import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Self, TypeVar

import lm_eval.models  # noqa: F401 (it loads its own models only into an empty registry)
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string
from tqdm import tqdm

from engine.errors import InputError, warn
from engine.evaluate.harness_options import read_options, sampling_params
from engine.evaluate.scoring import Passage, scores
from engine.runtime.config import EngineConfig
from engine.runtime.engine import Engine
from engine.runtime.request import Request

T = TypeVar("T")


@register_model("tokenrace")
class TokenraceLM(TemplateLM):  # type: ignore[misc]
    """docs/evaluating.md lists its arguments. Those that `hf` has too mean the same."""

    def __init__(
        self,
        add_bos_token: bool | None = None,
        think_end_token: str | int | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        options, self._chat_options = read_options(arguments)
        self._thinks = bool(arguments.get("enable_thinking"))
        if self._thinks and think_end_token is None:
            raise InputError(
                "enable_thinking needs think_end_token, or the thought would be judged"
            )
        self._config = EngineConfig(options)
        self.tokenizer, self.max_length = self._config.target.tokenizer, self._config.context
        if self.tokenizer is None:
            raise InputError("the model has no tokenizer, and the harness's tasks are text")
        if add_bos_token is not None:
            self.tokenizer = self._config.target.read_tokenizer(add_bos_token=add_bos_token)
        self._add_bos_token, self._thought_end = add_bos_token, think_end_token
        if str(think_end_token).isdigit():
            self._thought_end = int(str(think_end_token))
        self._engine = Engine(self._config)

    @classmethod
    def create_from_arg_string(cls, text: str, common: dict[str, Any] | None = None) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(text), common)

    @classmethod
    def create_from_arg_obj(cls, own: dict[str, Any], common: dict[str, Any] | None = None) -> Self:
        """`common` has the harness's flags. Its device is cuda:0 unasked, even with no GPU."""
        given = (common or {}).items()
        return cls(**{name: value for name, value in given if value not in (None, "cuda:0")} | own)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id  # type: ignore[no-any-return]

    @property
    def prefix_token_id(self) -> int:
        start = self.tokenizer.bos_token_id
        return self.eot_token_id if start is None else int(start)

    @property
    def tokenizer_name(self) -> str:
        return (self._config.options.tokenizer or self._config.target.name).replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """For the harness's records, and the key of its cache."""
        return (
            self._config.encoder.chat.template(self._chat_options).text if chat_template else None
        )

    def get_model_info(self) -> dict[str, Any]:
        stats = self._engine.stats
        return {"model_backend": stats.model_backend, "sampler_backend": stats.sampler_backend}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # a chat template may have written BOS
            has_start = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not has_start and self._add_bos_token is not False
        how = {"add_special_tokens": add_special_tokens, "verbose": False}
        return list(self.tokenizer.encode(string, **how))

    def apply_chat_template(self, messages: list[Any], add_generation_prompt: bool = True) -> str:
        return self._config.encoder.chat.template(self._chat_options).render(
            messages,
            tools=self._chat_options.offered_tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """If the context's last token swallows the whole continuation, each gets its own tokens."""
        context_ids, own = super()._encode_pair(context, continuation)
        if not own:
            kept = context.rstrip()
            whole = self.tok_encode(f"\n{context[len(kept) :]}{continuation}", False)
            own = whole[len(self.tok_encode("\n", False)) :]  # no space is put before it there
        return context_ids, own

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if self._thinks:
            raise InputError("enable_thinking goes only with tasks that generate")
        for key, _, continuation in requests:
            if not continuation:  # a score of 0 would beat every other choice
                raise InputError(f"a continuation has no token to score: {key!r:.200}")
        found = scores(self._engine, (self._passage(*request[1:]) for request in requests))
        answers = ((score.logprob, score.is_greedy) for score in found)
        return self._kept("loglikelihood", [key for key, *_ in requests], answers, disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = [self._windows(request.args[0]) for request in requests]
        found = scores(self._engine, (window for windows in texts for window in windows))
        answers = (sum(each.logprob for each in islice(found, len(windows))) for windows in texts)
        keys = [request.args for request in requests]
        return self._kept("loglikelihood_rolling", keys, answers, disable_tqdm)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        keys = [request.args for request in requests]
        return self._kept("generate_until", keys, self._texts(keys), disable_tqdm)

    def _texts(self, keys: list[tuple[str, dict[str, Any]]]) -> Iterator[str]:
        # The harness seeds `random` with its --seed, and a repeated request must get a new text.
        end, generation = self.tokenizer.eos_token, self._config.target.generation_config
        each = [
            sampling_params(given, generation, end, random.getrandbits(64)) for _, given in keys
        ]

        def requests() -> Iterator[Request]:
            for (context, _), params in zip(keys, each, strict=True):
                if (room := self.max_length - (params.max_tokens or 0)) < 1:
                    raise InputError(
                        f"max_gen_toks is {params.max_tokens}, which leaves a prompt no room "
                        f"in the context of {self.max_length}"
                    )
                yield self._engine.requests.build(_last(self.tok_encode(context), room), params)

        for result, params in zip(self._engine.results(requests()), each, strict=True):
            if result.error:
                raise InputError(f"cannot generate: {result.error}")
            yield self._answer(result.outputs[0].token_ids, list(params.stop))

    def _answer(self, token_ids: list[int], stops: list[str]) -> str:
        """What follows the thought, if its end is given, up to a stop."""
        end = self._thought_end
        if isinstance(end, int) and end in token_ids:
            token_ids = token_ids[len(token_ids) - token_ids[::-1].index(end) :]
        text = self.tokenizer.decode(token_ids, skip_special_tokens=True)
        if isinstance(end, int):
            text, end = text.lstrip(), None
        return str(postprocess_generated_text(text, stops, end))

    def _passage(self, context: list[int], continuation: list[int]) -> Passage:
        if len(continuation) > self.max_length:
            raise InputError(
                f"a continuation of {len(continuation)} tokens does not fit "
                f"the context of {self.max_length}"
            )
        whole = (context or [self.prefix_token_id]) + continuation
        return Passage(_last(whole, self.max_length + 1), len(continuation))

    def _windows(self, text: str) -> list[Passage]:
        token_ids, start = self.tok_encode(text), self.prefix_token_id
        windows = get_rolling_token_windows(token_ids, start, self.max_length, context_len=1)
        return [self._passage(*make_disjoint_window(window)) for window in windows]

    def _kept(self, kind: str, keys: list[Any], answers: Iterable[T], is_quiet: bool) -> list[T]:
        """Each answer goes to the harness's cache as it comes, so that a stopped run keeps it."""
        kept = []
        for key, answer in zip(keys, tqdm(answers, kind, len(keys), disable=is_quiet), strict=True):
            self.cache_hook.add_partial(kind, key, answer)
            kept.append(answer)
        return kept


def _last(token_ids: list[int], count: int) -> list[int]:
    if len(token_ids) > count:
        warn("a task's text is longer than the context allows, so its start is cut off")
    return token_ids[-count:]
