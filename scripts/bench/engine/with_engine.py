"""Tokenrace, through its public interface."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from bench.engine.job import TEMPERATURE, TOP_P, Answer, Job
from engine import LLM, RequestOutput, SamplingParams
from engine.errors import InputError


def load(model: str, threads: int, **options: Any) -> "Ours":
    """No draft unless one is named: the default's lookup would gain from a repeated prompt."""
    torch.set_num_threads(threads)
    return Ours(LLM(model, **{"device": "cpu", "draft": "none"} | options))


def sampling_params(job: Job) -> list[SamplingParams]:
    params = SamplingParams(temperature=0, max_tokens=job.new_tokens, ignore_eos=True)
    if not job.greedy:
        params = replace(params, temperature=TEMPERATURE, top_p=TOP_P)
    if job.json_schema:
        params = replace(params, json_schema=job.json_schema, ignore_eos=False)
    return [replace(params, seed=seed) for seed in job.seeds]


def _checked(results: list[RequestOutput]) -> list[RequestOutput]:
    if errors := [result.error for result in results if result.error]:
        raise InputError(errors[0])
    return results


def answer(results: list[RequestOutput]) -> Answer:
    outputs = [result.outputs[0] for result in _checked(results)]
    return Answer(
        [each.token_ids for each in outputs],
        sum(each.drafted_tokens for each in outputs),
        sum(each.accepted_tokens for each in outputs),
    )


@dataclass(frozen=True)
class Ours:
    llm: LLM

    def __call__(self, job: Job) -> Answer:
        return answer(self.llm.generate(job.prompts, sampling_params(job)))

    def logprobs(self, tokens: list[int]) -> list[float]:
        """Of each token but the first, given those before it."""
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        (result,) = _checked(self.llm.generate([tokens], [params]))
        found = zip(tokens, result.prompt_logprobs or [], strict=True)
        return [at[token].logprob for token, at in found if at]
