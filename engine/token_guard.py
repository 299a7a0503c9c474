"""Keeps the tokens that mark turns, and other special ones, out of a chat's messages."""

import copy
import difflib
import functools
import re
import secrets
from collections.abc import Callable
from typing import Any

Render = Callable[[Callable[[str], str]], str]  # the prompt, with each text from outside changed


class TokenGuard:
    """Only the template writes the guarded tokens. One that a message spells out stays text.

    Each has an alias that no user can guess. A second rendering, with aliases in the messages,
    shows which are the template's. Those go as aliases to a tokenizer that knows no other spelling.
    """

    def __init__(self, tokenizer: Any, guarded: frozenset[str]) -> None:
        self._tokenizer, self._guarded, mark = tokenizer, guarded, secrets.token_hex(16)
        added = tokenizer.added_tokens_decoder
        # The tokenizer can only be told to split all of its special tokens.
        self._tokens = {
            n: each for n, each in added.items() if each.special or each.content in guarded
        }
        self._aliases = {each.content: f"{mark}{n}." for n, each in self._tokens.items()}
        self._names = {alias: name for name, alias in self._aliases.items()}
        longest_first = sorted([*self._aliases, *self._names], key=len, reverse=True)
        self._spellings = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, render: Render, check: Callable[[str], None]) -> list[int]:
        spelled: set[str] = set()

        def hide(found: re.Match[str]) -> str:
            if found[0] not in self._guarded:
                return found[0]
            spelled.add(found[0])
            return self._aliases[found[0]]

        def hidden(text: str) -> str:
            return self._spellings.sub(hide, text)

        def noted(text: str) -> str:
            hidden(text)
            return text

        check(text := render(noted))
        how = {"add_special_tokens": False, "verbose": False}
        pieces = self._spellings.split(text)  # text, a token, text and so on
        if spelled:
            allowed = self._written_by_template(pieces, render(hidden), spelled)
        else:
            allowed = set(range(1, len(pieces), 2))
            token_ids = list(self._tokenizer.encode(text, **how))
            # There are more if the tokenizer's normalizer has made one of another spelling.
            if sum(token in self._tokens for token in token_ids) <= len(allowed):
                return token_ids
        text = "".join(self._aliases[x] if at in allowed else x for at, x in enumerate(pieces))
        tokenizer, real_ids = self._with_aliases
        token_ids = tokenizer.encode(text, split_special_tokens=True, **how)
        return [real_ids.get(token, token) for token in token_ids]

    def _written_by_template(self, pieces: list[str], marked: str, spelled: set[str]) -> set[int]:
        """The places among `pieces` of the tokens that no message wrote."""
        theirs = self._spellings.split(marked)
        named = [self._names.get(piece, piece) for piece in theirs]
        matches = [(0, 0, len(pieces))]
        if named != pieces:  # the template looks into the messages, and an alias misled it
            matches = [*difflib.SequenceMatcher(None, pieces, named, False).get_matching_blocks()]
        own = {
            a + i for a, b, size in matches for i in range(size) if theirs[b + i] in self._aliases
        }
        return {at for at in range(1, len(pieces), 2) if at in own or pieces[at] not in spelled}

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
