"""How a seed becomes the key of a row's noise."""

import hashlib
import json
import secrets
from collections.abc import Sequence

_JSON_SAFE = 2**53  # every JSON reader keeps a smaller integer whole


def _hash(value: object) -> int:
    text = json.dumps(value, separators=(",", ":"))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def sample_key(seed: int, prompt_ids: Sequence[int], index: int) -> int:
    """One seed gives unrelated noise to different prompts, and to each of a prompt's n samples."""
    return _hash([seed, list(prompt_ids), index])


def row_seed(job_seed: int, row_id: object) -> int:
    return _hash([job_seed, str(row_id)]) % _JSON_SAFE


def random_seed() -> int:
    return secrets.randbelow(_JSON_SAFE)
