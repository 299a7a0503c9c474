"""A model's compiled grammars. llguidance is imported when the first is asked for."""

from collections.abc import Collection
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from engine.errors import InputError
from engine.extras import require_extra
from engine.options.sampling import SamplingParams
from engine.structured.constraint import Grammar

if TYPE_CHECKING:
    from engine.structured.token_table import Lexicon

REMEMBERED = 64


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lexicon: Lexicon | None = None
        self._remembered = lru_cache(REMEMBERED)(self._compile)

    def of(self, params: SamplingParams, stop_ids: Collection[int]) -> Grammar | None:
        """The request's grammar, if it has one. One that cannot be enforced raises InputError."""
        if (form := params.form) is None:
            return None
        lexicon = self._lexicon_for(form)
        # A forced token that the request rules out would leave the sampler nothing to draw.
        rules_out_text = params.allowed_token_ids or any(
            map(lexicon.is_text, (*params.banned_token_ids, *stop_ids))
        )
        matcher = self._remembered(form, getattr(params, form), not rules_out_text)
        if isinstance(matcher, str):
            raise InputError(f"{form} cannot be enforced: {matcher}")
        stops = sum(1 << token for token in stop_ids)
        return Grammar(form, matcher, self._vocab_size, stops, lexicon(b"a"), lexicon)

    def _lexicon_for(self, form: str) -> "Lexicon":
        if self._lexicon is None:
            if self._tokenizer is None:
                raise InputError(f"{form} needs text, and the model has no tokenizer")
            require_extra("structured", "llguidance", form)
            from engine.structured.token_table import Lexicon

            self._lexicon = Lexicon(self._tokenizer, self._vocab_size)
        return self._lexicon

    def _compile(self, form: str, value: object, forces_tokens: bool) -> Any:
        """A matcher, or why there is none, since a refusal can take as long to find."""
        from engine.structured.compiler import compile_form

        try:
            return compile_form(form, value, self._lexicon_for(form), forces_tokens)
        except InputError as error:
            return str(error)
