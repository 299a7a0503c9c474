"""Where one sequence stands in its grammar. A set of tokens is an int with a bit for each id."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple


def as_bits(token_ids: Iterable[int]) -> int:
    return sum(1 << token for token in {*token_ids})


class Grammar(NamedTuple):
    constraint_name: str
    start: Any  # llguidance's matcher, which is only ever copied
    vocab_size: int  # also the id that the matcher allows where the text is whole
    stops: int
    lead_in: list[int]  # tokens after which a text decodes as it is, leading space and all
    tokenize: Callable[[bytes], list[int]]


class Constraint:
    """Its matcher may run ahead of the output along a draft, and the masks on the way are kept."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher: Any = None  # made at the first mask, since thousands of samples may wait
        self._output: list[int] = []
        self._ahead: list[int] = []
        self._masks: list[int] = []  # after the output, and after each token ahead
        self.error: str | None = None

    @property
    def is_complete(self) -> bool:
        """Whether nothing can follow the output."""
        return not self._masks[0]

    def is_match(self, text: str) -> bool:
        """Whether this text, which need not be the output's, is a whole match."""
        matcher = self._grammar.start.deep_copy()
        token_ids = self._grammar.tokenize(text.encode())
        return bool(matcher.consume_tokens(token_ids) and matcher.is_accepting())

    def masks(self, draft: Sequence[int] = ()) -> list[int]:
        """What may follow the output, and then each drafted token in turn.

        They stop short at a token that is illegal or ends the text. No row after it is needed.
        """
        if self._matcher is None:
            self._restart()
            self._masks = [self._mask(self._allowed())]
        for count, token in enumerate(draft):
            if self._ahead[count : count + 1] != [token] and not self._try(count, token):
                return self._masks[: count + 1]
        return self._masks[: len(draft) + 1]

    def advance(self, token: int) -> None:
        """Adds a token that the last masks allowed. It sets `error` if the matcher gives up."""
        if self._ahead[:1] != [token]:
            self._step(0, token)
            if self._matcher.is_error():
                name = self._grammar.constraint_name
                self.error = f"{name} cannot be enforced: {error_message(self._matcher)}"
        self._output.append(token)
        del self._ahead[0], self._masks[0]

    def _try(self, count: int, token: int) -> bool:
        """Whether the text goes on after this drafted token, the next after `count` of them."""
        if not self._masks[count] >> token & 1 or self._grammar.stops >> token & 1:
            return False
        self._step(count, token)
        if self._matcher.is_error():  # for good, but a token that was only drafted fails nothing
            self._restart()
            del self._ahead[count:], self._masks[count + 1 :]
            self._matcher.consume_tokens(self._output + self._ahead)
            return False
        return bool(self._masks[-1])

    def _step(self, count: int, token: int) -> None:
        if len(self._ahead) > count:
            self._matcher.rollback(len(self._ahead) - count)
        self._matcher.consume_token(token)
        allowed = self._allowed()
        is_over = allowed == 1 << self._grammar.vocab_size
        self._ahead[count:] = [token]
        self._masks[count + 1 :] = [0 if is_over else self._mask(allowed)]

    def _restart(self) -> None:
        self._matcher = self._grammar.start.deep_copy()

    def _allowed(self) -> int:
        return int.from_bytes(self._matcher.compute_bitmask(), "little")

    def _mask(self, allowed: int) -> int:
        """A token that ends the text is allowed where the text is whole, and nowhere else."""
        whole, stops = 1 << self._grammar.vocab_size, self._grammar.stops
        return allowed ^ whole | stops if allowed & whole else allowed & ~stops


def error_message(matcher: Any) -> str:
    """llguidance's error in one line, without the grammar that we wrote around the user's text."""
    message: str = matcher.get_error()
    if message.startswith("NoExtension"):
        return "no text can match it"
    if syntax := re.search(r"^error: (.*)", message, re.MULTILINE):
        return f"bad regex: {syntax[1]}"
    if "lookarounds not supported" in message:
        return r"bad regex: \b is not supported, and ^ and $ only at its ends"
    if "coerce_one_of" in message:
        return "the branches of a oneOf may overlap; use anyOf, or give each a `const` tag"
    line = message.splitlines()[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", line)[:200]
