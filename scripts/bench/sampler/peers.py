"""The samplers that are built from torch's operations."""

from collections.abc import Callable

import torch
import transformers
from torch import Tensor

from bench.sampler.case import Case
from engine.sampling import SamplingParams


def transformers_sampler(case: Case) -> Callable[[], list[Tensor]]:
    """What `generate` does. It has one setting a batch, so mixed rows go in a group for each."""
    step = len(case.settings)
    groups = [
        (_generate_step(params), case.history[first::step], case.logits[first::step])
        for first, params in enumerate(case.settings)
    ]
    return lambda: [draw(history, logits) for draw, history, logits in groups]


def _generate_step(params: SamplingParams) -> Callable[[Tensor, Tensor], Tensor]:
    processors = transformers.LogitsProcessorList()
    if params.repetition_penalty != 1:  # it has no frequency or presence penalty to pay for
        processors.append(transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty))
    if params.temperature == 0:
        return lambda history, logits: processors(history, logits).argmax(-1)
    if params.temperature != 1:
        processors.append(transformers.TemperatureLogitsWarper(params.temperature))
    if params.top_k:
        processors.append(transformers.TopKLogitsWarper(params.top_k))
    if params.top_p < 1:
        processors.append(transformers.TopPLogitsWarper(params.top_p))
    if params.min_p:
        processors.append(transformers.MinPLogitsWarper(params.min_p))
    return lambda history, logits: torch.multinomial(processors(history, logits).softmax(-1), 1)


def sorting_sampler(params: SamplingParams, history: Tensor) -> Callable[[Tensor], Tensor]:
    """The usual GPU sampler: one sort, if a filter needs it. A CUDA graph can capture it."""
    counts = (history[:, :, None] == history[:, None, :]).sum(2)
    shifts = counts * params.frequency_penalty + params.presence_penalty
    repetition = params.repetition_penalty

    def race(probabilities: Tensor) -> Tensor:
        # Unlike torch.multinomial, this never waits for the device.
        return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(1, True)

    def draw(logits: Tensor) -> Tensor:
        x = logits.float()
        if params.has_penalty:
            old = x.gather(1, history)
            x = x.scatter(1, history, old.mul(repetition).where(old < 0, old / repetition) - shifts)
        if params.temperature != 1:
            x = x / params.temperature
        if not params.top_k and params.top_p == 1:
            return race(x.softmax(1))
        x, ids = x.sort(dim=1, descending=True)
        kept = x[:, : params.top_k or None].softmax(1)
        return ids.gather(1, race(kept.masked_fill(kept.cumsum(1) - kept >= params.top_p, 0)))

    return draw


def flashinfer_sampler(params: SamplingParams) -> Callable[[Tensor], object]:
    """From logits, with its own softmax. It has no penalties."""
    from flashinfer import sampling

    def draw(logits: Tensor) -> object:
        if not params.top_k and params.top_p == 1 and params.temperature == 1:
            return sampling.sampling_from_logits(logits)
        probs = sampling.softmax(logits, params.temperature)
        if params.top_k:
            return sampling.top_k_top_p_sampling_from_probs(probs, params.top_k, params.top_p)
        return sampling.top_p_sampling_from_probs(probs, params.top_p)

    return draw
