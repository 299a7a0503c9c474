"""What drafts with no model. It runs on the host, before the step."""

from typing import NamedTuple, Protocol

from engine.scheduling.sequence import Sequence


class Offer(NamedTuple):
    token_ids: list[int]  # legal ones, since they go to an embedding
    chances: list[float]  # that each is right, and all before it


class Proposer(Protocol):
    def offer(self, sequence: Sequence, most: int) -> Offer:
        """At most this many tokens, or none."""

    def finish(self, sequence: Sequence) -> None:
        """Its text has ended."""
        return None
