"""How a seed becomes the key of a row's noise."""

import hashlib
import itertools
import json
import secrets
from collections.abc import Iterator, Sequence

_JSON_SAFE = 2**53  # every JSON reader keeps a smaller integer whole


def _digest(text: str) -> "hashlib.blake2b":
    return hashlib.blake2b(text.encode(), digest_size=8)


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _hash(value: object) -> int:
    return int.from_bytes(_digest(_compact(value)).digest(), "little")


def sample_keys(seed: int, prompt_ids: Sequence[int]) -> Iterator[int]:
    """The hash of [seed, prompt_ids, i] for each sample i. The prompt is hashed once for all.

    So one seed gives unrelated noise to different prompts, and to each of a prompt's samples.
    """
    start = _digest(_compact([seed, list(prompt_ids)]).removesuffix("]"))
    for index in itertools.count():
        own = start.copy()
        own.update(f",{index}]".encode())
        yield int.from_bytes(own.digest(), "little")


def sample_key(seed: int, prompt_ids: Sequence[int], index: int) -> int:
    return _hash([seed, list(prompt_ids), index])


def row_seed(job_seed: int, row_id: object) -> int:
    return _hash([job_seed, str(row_id)]) % _JSON_SAFE


def request_seeds(seed: int | None) -> Iterator[int]:
    """For requests with none of their own, in the order in which they are made."""
    return (random_seed() if seed is None else row_seed(seed, n) for n in itertools.count())


def random_seed() -> int:
    return secrets.randbelow(_JSON_SAFE)
