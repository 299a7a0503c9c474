"""Tokenrace, through its public interface."""

from dataclasses import replace
from typing import Any

import torch

from bench.engine.job import TEMPERATURE, TOP_P, Answer, Generate, Job
from engine import LLM, SamplingParams
from engine.errors import InputError


def load(model: str, threads: int, **options: Any) -> Generate:
    torch.set_num_threads(threads)
    llm = LLM(model, **{"device": "cpu"} | options)

    def generate(job: Job) -> Answer:
        params = SamplingParams(temperature=0, max_tokens=job.new_tokens, ignore_eos=True)
        if not job.greedy:
            params = replace(params, temperature=TEMPERATURE, top_p=TOP_P)
        results = llm.generate(job.prompts, [replace(params, seed=seed) for seed in job.seeds])
        if errors := [result.error for result in results if result.error]:
            raise InputError(errors[0])
        outputs = [result.outputs[0] for result in results]
        return Answer(
            [each.token_ids for each in outputs],
            sum(each.drafted_tokens for each in outputs),
            sum(each.accepted_tokens for each in outputs),
        )

    return generate
