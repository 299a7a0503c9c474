"""Where a reply stands between a model's thought and its answer.

The markers are found in the text, since some models write one as several tokens. A state never
changes, so a draft can be followed and then dropped.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from enum import Enum, auto
from typing import NamedTuple

import regex

from engine.text.stops import safe_length

_LONGEST_HEADER = 128  # characters


class ReasoningFormat(NamedTuple):
    signs: tuple[str, ...]  # a chat template or a tokenizer that has one uses the format
    start: str
    end: str
    # In gpt-oss's channels, every part of a reply is a message with a header.
    next_message: str = ""
    final: str = ""
    answer_header: str = ""  # a regex for `final` and its like


FORMATS = (
    ReasoningFormat(("<think>", "</think>"), "<think>", "</think>"),
    ReasoningFormat(("[THINK]", "[/THINK]"), "[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat(("<channel|>",), "<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningFormat(
        ("<|channel|>",),
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant",
        "<|channel|>final<|message|>",
        r"<\|channel\|>(final|commentary)( ?<\|constrain\|>\w+)?<\|message\|>",
    ),
)


def find_format(template: str, added_tokens: Collection[str]) -> ReasoningFormat | None:
    for known in (template, added_tokens):
        for form in FORMATS:
            if any(sign in known for sign in form.signs):
                return form
    return None


class Phase(Enum):
    UNDECIDED = auto()  # at the start, and after a thought
    THINKING = auto()
    ANSWERING = auto()


class State(NamedTuple):
    phase: Phase
    held: str = ""  # text that may be part of a marker. Just after one, the rest of its token
    thought_tokens: int | None = None  # None before any thought
    has_header: bool = False  # the answer began after one, and not with the held text


class ReasoningParser:
    """`encode` gives the tokens of a text that follows another."""

    def __init__(
        self,
        form: ReasoningFormat,
        spell: Callable[[int], str | None],
        encode: Callable[[str], list[int]],
    ) -> None:
        self.format, self._spell, self._encode = form, spell, encode
        lead = rf"\s*(?:{regex.escape(form.next_message)})?"
        self._start = regex.compile(lead + regex.escape(form.start))
        self._header = regex.compile(f"{lead}(?:{form.answer_header})") if form.final else None
        self._at_start = self._paths(map(encode, [form.start, form.final]))
        # A constrained answer may follow a gap, as the model has learned to write one.
        gaps = [encode(" "), encode("\n\n"), encode("\n") * 2]
        header = encode(form.next_message + form.final)
        self._after_thought = self._paths([header] if form.final else gaps)
        # An end of several tokens may be partly written when the budget runs out.
        parts = range(len(form.end)) if len(encode(form.end)) > 1 else [0]
        self._closing = {count: encode(form.end[count:])[0] for count in parts}

    def first_state(self, prompt_end: str, written: str = "") -> State:
        """A template may open the thought, or close it. `written` starts a continued reply."""
        if written.strip():
            state = self._decided(written, None)
            if state.phase is Phase.THINKING:
                state = self._thinking(state._replace(held=""), state.held, is_masked=False)
            return state._replace(held="", thought_tokens=state.thought_tokens and 0)
        if prompt_end.rstrip().endswith(self.format.start):
            return State(Phase.THINKING, thought_tokens=0)
        is_closed = prompt_end.rstrip().endswith(self.format.final or self.format.end)
        return State(Phase.ANSWERING if is_closed else Phase.UNDECIDED)

    def step(self, state: State, token_id: int, is_masked: bool) -> State:
        """If it `is_masked`, only the tokens of `marker_tokens` can be part of a marker."""
        piece = self._spell(token_id) or ""
        if state.phase is Phase.THINKING:
            return self._thinking(state, piece, is_masked)
        if state.phase is Phase.ANSWERING:
            ends_message = self.format.final and piece == self.format.end
            return State(Phase.UNDECIDED, "", state.thought_tokens) if ends_message else state
        if is_masked and token_id not in self.marker_tokens(state):
            return State(Phase.ANSWERING, "", state.thought_tokens)
        return self._decided(state.held + piece, state.thought_tokens)

    def marker_tokens(self, state: State) -> Collection[int]:
        """Those that go on with a marker or a gap, while it is undecided."""
        paths = self._at_start if state.thought_tokens is None else self._after_thought
        return paths.get(state.held, ())

    def may_answer(self, state: State) -> bool:
        """Whether the answer's first token may come now, while it is undecided."""
        return not (self.format.final or state.held.strip())

    @property
    def closing_tokens(self) -> list[int]:
        """All that a budget forces."""
        return self._encode(self.format.end + self.format.next_message + self.format.final)

    def closing_token(self, state: State) -> int:
        written = len(state.held) - safe_length(state.held, [self.format.end])
        return self._closing.get(written, self._closing[0])

    def _thinking(self, state: State, piece: str, is_masked: bool) -> State:
        text, end, count = state.held + piece, self.format.end, state.thought_tokens or 0
        if end not in text:
            return State(Phase.THINKING, text[-len(end) :], count + 1)
        rest = text.partition(end)[2]
        if is_masked and (rest.strip() or self.format.final):  # no mask has allowed it
            rest = ""
        return self._decided(rest, count)

    def _decided(self, text: str, count: int | None) -> State:
        may_think = count is None or self.format.final
        start = self._start.match(text, partial=True) if may_think else None
        header = self._header.match(text, partial=True) if self._header else None
        if start and not start.partial:
            return State(Phase.THINKING, text[start.end() :], count or 0)
        if header and not header.partial:
            return State(Phase.ANSWERING, "", count, has_header=True)
        is_open = (start or header or not text.strip()) and len(text) <= _LONGEST_HEADER
        return State(Phase.UNDECIDED if is_open else Phase.ANSWERING, text * bool(is_open), count)

    def _paths(self, markers: Iterable[list[int]]) -> dict[str, set[int]]:
        """From the text of a marker so far to the tokens that may come next."""
        paths = defaultdict(set)
        for token_ids in markers:
            for at, token in enumerate(token_ids):
                paths["".join(self._spell(each) or "" for each in token_ids[:at])].add(token)
        return paths
