"""Random calls of the CPU sampler. Each row is checked, and one a call against the reference."""

import math
from collections import Counter

import torch

from engine.sampling import SamplingBatch, SamplingParams, Status, cpu, sample
from engine.sampling.output import SamplerOutput
from engine.sampling.packing import DTYPES
from tests.exact import threads
from tests.sampling.random_calls import random_params
from tests.soak.hostile import hostile_rows

LOGITS_IN_A_CALL = 2**17
COMPARED, OTHER = "rows held to the reference", "of which with another token, at a near tie"


def fuzz(rng, rows):
    counts = Counter({"sampler rows": 0})
    while counts["sampler rows"] < rows:
        size = rng.randint(1, rng.choice([3, 70, 70, 300, 1100, 5000, 20_000, 270_000]))
        sequences = _sequences(rng, size)
        for _ in range(4):
            with threads(rng.choice([1, 1, 2, 3])):
                _call(rng, size, sequences, counts)
    assert counts[OTHER] <= 1 + counts[COMPARED] / 1000, counts
    return dict(counts)


def overrun():
    """Past the checks of `sample`, a call that reads one logit too many. ASan must see it."""
    logits, batch = torch.zeros(1, 100), SamplingBatch([SamplingParams()])
    cpu.pack_call = lambda *call, pack=cpu.pack_call: pack(*call).replace(
        (100).to_bytes(4, "little") + bytes(4), (101).to_bytes(4, "little") + bytes(4)
    )
    sample(logits, batch, backend="cpu")


def _sequences(rng, size):
    def histories():
        return [rng.choices(range(size), k=rng.choice([0, 3, 200])) for _ in params]

    params = [random_params(rng, size) for _ in range(rng.randint(1, 12))]
    return SamplingBatch(params, histories(), histories(), [rng.randrange(size)])


def _call(rng, size, sequences, counts):
    most = max(2, min(4096, LOGITS_IN_A_CALL // size))
    rows = rng.choice([most, rng.randint(1, most)])
    which = torch.randint(len(sequences), (rows,))
    seen = (torch.rand(rows) * (sequences.output_lengths[which] + 1)).long()
    batch = sequences.select(which, seen.minimum(sequences.output_lengths[which]))
    if rng.random() < 0.3:
        batch.drafted = torch.randint(-1, size, (rows,))
        batch.candidate_window = rng.choice([1, 5, size])
    logits = _laid_out(rng, values := hostile_rows(rng, rows, size, rng.choice(DTYPES)))
    positions, bitmask = torch.randint(2**32, (rows,)), None
    if rng.random() < 0.3:
        bitmask = torch.randint(-(2**31), 2**31, (rows, -(-size // 32)), dtype=torch.int32)
    out = SamplerOutput(torch.full((rows,), 1057103872), torch.zeros(rows, dtype=torch.int32))
    ids, status = sample(logits, batch, positions, size, bitmask, "cpu", out)

    is_ok, is_bad = status == Status.OK, (values.isnan() | values.isposinf()).any(1)
    assert (status == Status.BAD_LOGITS).equal(is_bad)
    assert (is_ok | is_bad | (status == Status.NO_CANDIDATE)).all()
    assert ((ids >= 0) & (ids < size) & (is_ok | (ids == 0))).all()
    assert values.gather(1, ids[:, None])[is_ok].isfinite().all()
    if bitmask is not None:
        assert (bitmask.gather(1, ids[:, None] // 32)[:, 0] >> ids % 32 & 1)[is_ok].all()

    one = slice(row := rng.randrange(rows), row + 1)
    own_mask = None if bitmask is None else bitmask[one]
    expected = sample(values[one], batch.part(one), positions[one], size, own_mask, "reference")
    assert status[row] == expected.status
    counts["of those, with over 1,000 logits"] += rows * (size > 1000)
    counts["of those, with over 32,000 logits"] += rows * (size > 32_000)
    counts.update({"sampler rows": rows, COMPARED: 1, OTHER: int(ids[row] != expected.token_ids)})
    counts.update(
        {f"rows with {each.name}": int((status == each).sum()) for each in list(Status)[:3]}
    )


def _laid_out(rng, values):
    """With random strides, and NaN wherever the sampler must not look."""
    rows, size = values.shape
    before, after, step = (
        rng.choice([0, 0, 1, 3]),
        rng.choice([0, 0, 1, 70]),
        rng.choice([1, 1, 1, 2]),
    )
    storage = values.new_full((rows, before + (size + after) * step), math.nan)
    if rng.random() < 0.1:
        storage = storage.T.contiguous().T
    logits = storage[:, before::step]
    logits[:, :size] = values
    return logits
