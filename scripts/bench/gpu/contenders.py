"""Each engine as one function: it draws this many tokens for every prompt, at temperature 1."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from engine import LLM, SamplingParams
from engine.console import quiet_transformers

Prompts = list[list[int]]
Generate = Callable[[Prompts, int], Prompts]


def ours(llm: LLM) -> Generate:
    def generate(prompts: Prompts, tokens: int) -> Prompts:
        # With one seed, random weights would write much the same for all, which a lookup drafts.
        params = [SamplingParams(seed=sum(x), max_tokens=tokens, ignore_eos=True) for x in prompts]
        return [result.outputs[0].token_ids for result in llm.generate(prompts, params)]

    return generate


def without_graphs(llm: LLM) -> Generate:
    """The same kernels, launched one by one. No option asks for this, since it gains nothing."""
    runner: Any = llm._engine.loop.decode_step.target
    graphs, generate = runner.model, ours(llm)

    def eagerly(prompts: Prompts, tokens: int) -> Prompts:
        runner.model = graphs.program
        try:
            return generate(prompts, tokens)
        finally:
            runner.model = graphs

    return eagerly


def with_transformers(folder: Path) -> Generate:
    quiet_transformers()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16").to("cuda")
    model.generation_config.eos_token_id = None

    def generate(prompts: Prompts, tokens: int) -> Prompts:
        ids = torch.tensor(prompts, device="cuda")
        how = {"do_sample": True, "top_k": 0, "max_new_tokens": tokens}
        drawn: Prompts = model.generate(ids, **how)[:, ids.shape[1] :].tolist()
        return drawn

    return generate


def with_vllm(folder: Path) -> Generate:
    import vllm

    llm = vllm.LLM(str(folder), skip_tokenizer_init=True, gpu_memory_utilization=0.7)

    def generate(prompts: Prompts, tokens: int) -> Prompts:
        params = vllm.SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)
        results = llm.generate([{"prompt_token_ids": x} for x in prompts], params, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    return generate
