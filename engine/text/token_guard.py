"""Keeps the tokens that mark turns, and other special ones, out of a chat's messages."""

import copy
import difflib
import functools
import re
import secrets
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

Render = Callable[[Callable[[str], str]], str]  # the prompt, with each text from outside changed

_PRIVATE_USE = 0xF0000
_TAG = re.compile(r"<[^<>\s]+>")


class TokenGuard:
    """Only the template writes the guarded tokens. One that a message spells out stays text.

    A second rendering, in which the messages can spell none, shows which are the template's. Those
    go as aliases, which no user can guess, to a tokenizer that knows no other spelling.
    """

    def __init__(self, tokenizer: Any, guarded: frozenset[str], template: str) -> None:
        self._tokenizer, self._guarded, mark = tokenizer, guarded, secrets.token_hex(16)
        added = tokenizer.added_tokens_decoder
        # The tokenizer can only be told to split all of its special tokens.
        self._tokens = {
            n: each for n, each in added.items() if each.special or each.content in guarded
        }
        self._aliases = {each.content: f"{mark}{n}." for n, each in self._tokens.items()}
        self._spellings = _any_of(self._aliases)

        # A template that deletes text could join a token's parts, so a lone first character, such
        # as "<", is hidden too. Whole tags that it may look for are left to it.
        firsts = sorted({token[0] for token in guarded})
        self._stand_ins = {first: chr(_PRIVATE_USE + n) for n, first in enumerate(firsts)}
        self._restored = {ord(stand_in): first for first, stand_in in self._stand_ins.items()}
        self._openers = {first for first in firsts if not re.match(r"[\w\s]", first)}
        tags = {*_TAG.findall(template), *(each.content for each in added.values())}
        whole = {tag for tag in tags if tag[0] in self._openers}
        self._suspects = _any_of(guarded | whole | self._openers)

    def encode(self, render: Render, check: Callable[[str], None]) -> list[int]:
        hidden: set[str] = set()

        def hide(found: re.Match[str]) -> str:
            if found[0] not in self._guarded and found[0] not in self._openers:
                return found[0]
            hidden.add(found[0])
            return self._stand_ins[found[0][0]] + found[0][1:]

        def noted(text: str) -> str:
            self._suspects.sub(hide, text)
            return text

        check(text := render(noted))
        pieces = self._spellings.split(text)  # text, a token, text and so on
        allowed = set(range(1, len(pieces), 2))
        if hidden:
            own = self._match(pieces, render(functools.partial(self._suspects.sub, hide)))
            possible = self._guarded if hidden & self._openers else hidden
            allowed = {at for at in allowed if at in own or pieces[at] not in possible}

        how = {"add_special_tokens": False, "verbose": False}
        if len(allowed) == len(pieces) // 2:
            token_ids = list(self._tokenizer.encode(text, **how))
            # There are more if the tokenizer's normalizer has made one of another spelling.
            if sum(token in self._tokens for token in token_ids) <= len(allowed):
                return token_ids
        text = "".join(self._aliases[x] if at in allowed else x for at, x in enumerate(pieces))
        tokenizer, real_ids = self._with_aliases
        token_ids = tokenizer.encode(text, split_special_tokens=True, **how)
        return [real_ids.get(token, token) for token in token_ids]

    def _match(self, pieces: list[str], second: str) -> set[int]:
        """The places among `pieces` of the tokens that the second rendering has too."""
        theirs = self._spellings.split(second.translate(self._restored))
        starts = accumulate(map(len, theirs), initial=0)
        is_written = [second.startswith(*each) for each in zip(theirs, starts, strict=False)]
        matches = [(0, 0, len(pieces))]
        if theirs != pieces:  # the template looks into the messages, and a stand-in misled it
            matches = [*difflib.SequenceMatcher(None, pieces, theirs, False).get_matching_blocks()]
        return {a + i for a, b, size in matches for i in range(size) if is_written[b + i]}

    @functools.cached_property
    def _with_aliases(self) -> tuple[Any, dict[int, int]]:
        """A copy of the tokenizer with the aliases as ordinary tokens, and what their ids mean."""
        from transformers import AddedToken  # here, so that reading rows does not wait for it

        tokenizer = copy.deepcopy(self._tokenizer)
        markers = [each.content for each in self._tokens.values() if not each.special]
        tokenizer.add_tokens([AddedToken(each, special=True) for each in markers], True)
        tokenizer.add_tokens(
            [
                AddedToken(
                    self._aliases[like.content],
                    lstrip=like.lstrip,
                    rstrip=like.rstrip,
                    normalized=like.normalized,
                )
                for like in self._tokens.values()
            ]
        )
        ids = tokenizer.convert_tokens_to_ids
        return tokenizer, {ids(self._aliases[each.content]): n for n, each in self._tokens.items()}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """The longest wins, as in a tokenizer."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
