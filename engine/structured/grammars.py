"""A model's compiled grammars. llguidance is imported when the first is asked for."""

from collections.abc import Collection
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from engine.errors import InputError, require_extra
from engine.options.sampling import SamplingParams
from engine.structured.constraint import Grammar, as_bits

if TYPE_CHECKING:
    from engine.structured.token_table import TokenTable

REMEMBERED = 64


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._tokens: TokenTable | None = None
        self._remembered = lru_cache(REMEMBERED)(self._compile)

    def of(self, params: SamplingParams, stop_ids: Collection[int]) -> Grammar | None:
        """The request's grammar, if it has one. One that cannot be enforced raises InputError."""
        if (constraint_name := params.constraint_name) is None or params.labels:
            return None
        tokens = self._tokens_for(constraint_name)
        # A forced token that the request rules out would leave the sampler nothing to draw.
        rules_out_text = (
            params.allowed_token_ids
            or params.bad_words
            or any(map(tokens.is_text, (*params.banned_token_ids, *stop_ids)))
        )
        matcher = self._remembered(
            constraint_name, getattr(params, constraint_name), not rules_out_text
        )
        if isinstance(matcher, str):
            raise InputError(f"{constraint_name} cannot be enforced: {matcher}")
        stops = as_bits(stop_ids)
        return Grammar(constraint_name, matcher, self._vocab_size, stops, tokens(b"a"), tokens)

    def _tokens_for(self, constraint_name: str) -> "TokenTable":
        if self._tokens is None:
            if self._tokenizer is None:
                raise InputError(f"{constraint_name} needs text, and the model has no tokenizer")
            require_extra("structured", "llguidance", constraint_name)
            from engine.structured.token_table import TokenTable

            self._tokens = TokenTable(self._tokenizer, self._vocab_size)
        return self._tokens

    def _compile(self, constraint_name: str, value: object, forces_tokens: bool) -> Any:
        """A matcher, or why there is none, since a refusal can take as long to find."""
        from engine.structured.compiler import compile_constraint

        try:
            return compile_constraint(
                constraint_name, value, self._tokens_for(constraint_name), forces_tokens
            )
        except InputError as error:
            return str(error)
