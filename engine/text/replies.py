"""How a model's reply is spelled: its thought, its labels, and the words that it may not hold."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from engine.errors import InputError
from engine.options.sampling import SamplingParams
from engine.text.chat import ReplyFormat
from engine.text.continuation import encode_continuation
from engine.text.detokenizer import Vocabulary
from engine.text.messages import Conversation, checked_messages
from engine.text.prompts import PromptEncoder
from engine.text.reasoning import ReasoningRules
from engine.text.reasoning_parser import Phase, ReasoningFormat, ReasoningParser, find_format

_PROMPT_END = 32  # tokens, in which a template opens or closes a thought
_REMEMBERED = 16_384


class Replies:
    def __init__(self, tokenizer: Any, encoder: PromptEncoder, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._encoder, self._vocabulary = tokenizer, encoder, vocabulary
        self._encode = functools.lru_cache(_REMEMBERED)(
            functools.partial(encode_continuation, tokenizer)
        )
        self._parsers: dict[ReasoningFormat, ReasoningParser] = {}

    def format_of(self, prompt: object) -> ReplyFormat:
        """A plain prompt's reply has no turn to open or close."""
        if isinstance(prompt, Conversation):
            return self._encoder.chat.reply_format(prompt.options)
        return self._plain

    def reasoning_format(self, prompt: object, params: SamplingParams) -> ReasoningFormat | None:
        """None where a thought is not looked for, as after a plain prompt with no budget."""
        has_budget = params.thinking_budget is not None
        if not (params.separate_reasoning and (has_budget or isinstance(prompt, Conversation))):
            return None
        if (form := self.format_of(prompt).reasoning) is None and has_budget:
            raise InputError(
                "thinking_budget is set, but the model does not think: neither its chat template "
                "nor its tokenizer has a thought's markers, such as <think>"
            )
        return form

    def reasoning(
        self,
        form: ReasoningFormat | None,
        prompt: object,
        prompt_ids: list[int],
        params: SamplingParams,
    ) -> ReasoningRules | None:
        """None if the reply can have no thought."""
        if form is None:
            return None
        if form not in self._parsers:
            self._parsers[form] = ReasoningParser(form, self._vocabulary.spell, self._encode)
        parser, end = self._parsers[form], self._vocabulary.decode(prompt_ids[-_PROMPT_END:])
        start = parser.first_state(end, _written(prompt))
        if start.phase is Phase.ANSWERING:
            return None
        return ReasoningRules(parser, start, params.thinking_budget, bool(params.constraint_name))

    def label_ids(self, prompt: object, labels: Sequence[str]) -> dict[str, list[int]]:
        """In a chat, as the template would write each as the whole reply."""
        reply = self.format_of(prompt)
        lead = "" if _written(prompt) else reply.lead
        return {x: self._tokens("labels", lead + x, True) + reply.closing_ids for x in labels}

    def bad_word_ids(self, words: Iterable[str]) -> list[list[int]]:
        """Each as it starts a text, and as it follows a space."""
        forms = (
            form for word in words for form in (word.lstrip(" ") or word, f" {word.lstrip(' ')}")
        )
        return [self._tokens("bad_words", form, False) for form in forms]

    def _tokens(self, option: str, text: str, is_plain: bool) -> list[int]:
        if self._tokenizer is None:
            raise InputError(f"{option} needs text, and the model has no tokenizer")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{option} has {text!a:.80}, which is not valid Unicode") from None
        if not (token_ids := self._encode(text, is_plain)):
            raise InputError(f"{option} has {text!r:.80}, which gives no token")
        return token_ids

    @functools.cached_property
    def _plain(self) -> ReplyFormat:
        tokenizer, form = self._tokenizer, None
        if tokenizer is not None:
            form = find_format(str(tokenizer.chat_template), tokenizer.get_added_vocab())
        return ReplyFormat("", form, [], None)


def _written(prompt: object) -> str:
    """The start of the reply, where the last message is continued."""
    if not (isinstance(prompt, Conversation) and prompt.options.continue_final_message):
        return ""
    return str(checked_messages(prompt)[-1]["content"] or "")
