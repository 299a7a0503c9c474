"""The reference sampler. It is the specification of every backend, so it is never tuned.

The numbers in the comments are the steps of docs/sampling.md.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.options.sampling import SamplingParams
from engine.sampling.batch import SamplingBatch
from engine.sampling.noise import noise
from engine.sampling.output import SamplerOutput, Status
from engine.sampling.packing import clamped_temperature, held_back_ids

LOGITS_AT_ONCE = 2**20  # rows go in groups, so that memory does not grow with their number
NEVER = -torch.inf


@torch.no_grad()
def sample_rows(
    logits: Tensor,
    batch: SamplingBatch,
    positions: Tensor,
    bitmask: Tensor | None,
    out: SamplerOutput,
) -> None:
    vocab_size = logits.shape[1]
    group = max(1, LOGITS_AT_ONCE // vocab_size)
    for start in range(0, len(batch), group):
        rows = slice(start, start + group)
        raw = logits[rows].float()
        x = torch.stack([adjust(row, batch, start + i, bitmask) for i, row in enumerate(raw)])

        status = torch.where((x == NEVER).all(1), Status.NO_CANDIDATE, Status.OK)  # 4
        status[(raw.isnan() | raw.isposinf()).any(1)] = Status.BAD_LOGITS  # 1
        failed = status != Status.OK

        x = x.masked_fill(failed[:, None], 0)
        sequences = [_sequence(batch, row) for row in range(len(batch))[rows]]
        params, keys = [batch.params[i] for i in sequences], [batch.keys[i] for i in sequences]
        scores = kept_weights(x, params) / noise(keys, positions[rows], vocab_size)
        winners = scores.argmax(1)  # 7
        if batch.drafted is not None:
            drafted = batch.drafted[rows]
            winners = drafted.where(
                _is_candidate(x, params, drafted, batch.candidate_window), winners
            )
        out.token_ids[rows] = winners.masked_fill(failed, 0)
        out.status[rows] = status


def _sequence(batch: SamplingBatch, row: int) -> int:
    return row if batch.sequences is None else int(batch.sequences[row])


def adjust(logits: Tensor, batch: SamplingBatch, row: int, bitmask: Tensor | None = None) -> Tensor:
    """One row in float32, after its masks, bias and penalties."""
    sequence = _sequence(batch, row)
    params, prompt_length = batch.params[sequence], int(batch.prompt_lengths[sequence])
    output_length = int(batch.output_lengths[row])
    x = logits.to(torch.float32, copy=True)
    ids = torch.arange(len(x), device=x.device)

    # 2
    if params.allowed_token_ids is not None:
        x[~torch.isin(ids, ids.new_tensor(params.allowed_token_ids))] = NEVER
    x[list(params.banned_token_ids)] = NEVER
    if output_length < params.min_tokens:
        x[list(held_back_ids(params, batch.end_token_ids))] = NEVER
    if bitmask is not None:
        x[(bitmask[row, ids // 32] >> ids % 32) & 1 == 0] = NEVER
    if params.logit_bias:
        biased = list(params.logit_bias)
        x[biased] = _stay_finite(x[biased], x[biased] + x.new_tensor([*params.logit_bias.values()]))

    # 3
    if params.has_penalty:
        history = batch.history[sequence, : prompt_length + output_length].long()
        repetition, frequency, presence = x.new_tensor(
            [params.repetition_penalty, params.frequency_penalty, params.presence_penalty]
        )
        is_legal = (history >= 0) & (history < len(x))  # a GPU appends its own draws unseen
        seen = history[is_legal].unique()
        old = x[seen]
        x[seen] = _stay_finite(old, torch.where(old < 0, old * repetition, old / repetition))
        seen, counts = history[prompt_length:][is_legal[prompt_length:]].unique(return_counts=True)
        x[seen] = _stay_finite(x[seen], x[seen] - (counts.float() * frequency + presence))
    return x


def _stay_finite(old: Tensor, new: Tensor) -> Tensor:
    largest = torch.finfo(torch.float32).max
    return torch.where(old == NEVER, old, new.clamp(-largest, largest))


def kept_weights(x: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """float64 [rows, V]: each token's weight, or 0 if a filter drops it."""
    ids, weights, kept = _in_order(x, params)
    return torch.zeros_like(weights).scatter(1, ids, weights * kept)


def _is_candidate(
    x: Tensor, params: Sequence[SamplingParams], tokens: Tensor, window: int
) -> Tensor:
    """Whether each row's token is among the first `window` that the row keeps."""
    ids, _, kept = _in_order(x, params)
    return ((ids == tokens[:, None]) & kept)[:, :window].any(1)


def _in_order(x: Tensor, params: Sequence[SamplingParams]) -> tuple[Tensor, Tensor, Tensor]:
    """For each place of the order: its token's id and weight, and whether that is kept."""
    vocab_size = x.shape[1]
    settings = [
        [clamped_temperature(p), p.top_k if 0 < p.top_k < vocab_size else 0, p.top_p, p.min_p]
        for p in params
    ]
    table = torch.tensor(settings, dtype=torch.float64, device=x.device)
    temperature, top_k, top_p, min_p = table.split(1, dim=1)

    # 5. Adding 0 turns -0.0 into 0.0, and a stable sort leaves ties in the order of their ids.
    ordered, ids = (x.double() + 0.0).sort(dim=1, descending=True, stable=True)
    weights = torch.where(temperature > 0, ((ordered - ordered[:, :1]) / temperature).exp(), 0)
    weights[:, 0] = 1

    # 6
    places = torch.arange(vocab_size, device=x.device)
    in_top_k = (top_k == 0) | (places < top_k)
    running = torch.nn.functional.pad((weights * in_top_k).cumsum(1), (1, 0))
    in_top_p = (top_p == 1) | (running[:, :-1] < top_p * running[:, -1:])
    can_win = (temperature > 0) & (ordered > NEVER)
    return ids, weights, (can_win & in_top_k & in_top_p & (weights >= min_p)) | (places == 0)
