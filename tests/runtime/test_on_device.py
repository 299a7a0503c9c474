"""The whole engine around the CUDA backend, on tiny models: in the emulator, and on a GPU."""

import pytest
import torch

from engine import LLM, SamplingParams
from engine.sampling import cuda, running_batch
from tests import tiny
from tests.host_reads import host_reads
from tests.spec_decode.clock import Machine

PROMPTS = [[5, 6, 7], [40] * 20, [100], [9, 9]]
NARROW = {"allowed_token_ids": range(5, 25), "ignore_eos": True}
MIXED = [
    SamplingParams(seed=1, max_tokens=30, top_k=20, top_p=0.9, logprobs=2, prompt_logprobs=1),
    SamplingParams(seed=2, max_tokens=12, repetition_penalty=1.5, **NARROW),
    SamplingParams(seed=3, max_tokens=40, frequency_penalty=0.7, **NARROW),
    SamplingParams(seed=4, max_tokens=25, presence_penalty=2, temperature=0, **NARROW),
]


def load(target, device, **options):
    options = {"draft": "none", "draft_tokens": 4} | options
    return LLM(target, device=device, dtype="float32", **options)


@pytest.mark.parametrize("verify", ["exact", "candidates"])
def test_generation_with_a_draft_gives_the_references_text(device, target, draft, verify):
    # Three at a time, so that histories change places as requests come and go.
    options = {"draft": draft, "verify": verify, "max_batch_size": 3}
    llm, reference = (load(target, device, sampler=s, **options) for s in ("auto", "reference"))
    results = llm.generate(PROMPTS, MIXED)
    assert tiny.essence(results) == tiny.essence(reference.generate(PROMPTS, MIXED))
    assert (llm.stats.sampler_backend, llm.stats.illegal_ids) == ("cuda", 0)
    assert 0 < llm.stats.accepted_tokens < llm.stats.drafted_tokens
    if verify == "exact":
        alone = load(target, device, max_batch_size=1)
        assert tiny.essence(results) == tiny.essence(alone.generate(PROMPTS, MIXED))


def test_candidates_whose_window_never_reaches_top_p_run_to_the_end(device, tmp_path):
    flat = tiny.save(tiny.constant(torch.zeros(1000)), tmp_path)
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, top_p=1.0)
    for backend in ("cuda", "cpu"):
        where = device if backend == "cuda" else "cpu"
        llm = load(flat, where, draft=flat, verify="candidates", sampler=backend)
        (result,) = llm.generate([[5]], params)
        output = result.outputs[0]
        assert (result.error, output.finish_reason, len(output.token_ids)) == (None, "length", 40)


def test_a_long_markdown_table_gives_200_legal_ids_and_top_k_1_is_greedy(device, target):
    llm = load(target, device)
    table = list(("| id | name |\n|---|---|\n" + "| 17 | pear |\n" * 40).encode())
    shared = {"ignore_eos": True, "max_tokens": 200, "seed": 0}
    params = [SamplingParams(**shared, **own) for own in ({}, {"top_k": 1}, {"temperature": 0})]
    sampled, top_1, greedy = tiny.ids(llm.generate([table] * 3, params))
    assert len(sampled) == len(greedy) == 200
    assert top_1 == greedy
    assert (llm.stats.sampler_backend, llm.stats.illegal_ids) == ("cuda", 0)


def test_the_steps_of_one_group_share_the_kernels_scratch(device, target, monkeypatch):
    llm, given, adjustments = load(target, device), [], cuda._scratch
    monkeypatch.setattr(
        cuda, "_scratch", lambda *call: given.append(adjustments(*call)) or given[-1]
    )
    llm.generate([[5], [6]], MIXED[1])
    assert len(given) == 12
    assert all(scratch is given[0] for scratch in given)


def steps_of(llm):
    steps, runner = [], tiny.runner_of(llm)
    sample = runner.sample
    runner.sample = lambda *call: steps.append(True) or sample(*call)
    return steps


@pytest.mark.parametrize("verify", ["exact", "candidates"])
@pytest.mark.parametrize("draft_tokens", [0, 1, 7])
def test_the_host_reads_the_device_once_a_step(device, target, draft, draft_tokens, verify):
    llm = load(target, device, draft=draft, draft_tokens=draft_tokens, verify=verify)
    steps = steps_of(llm)
    with host_reads() as reads:
        llm.generate(PROMPTS, MIXED)
    assert reads == ["cpu"] * len(steps)


@pytest.mark.parametrize("has_model", [False, True])
def test_no_proposer_adds_a_wait_even_under_a_grammar(device, target, draft, has_model):
    llm = load(target, device, draft=draft if has_model else "auto", draft_tokens="auto")
    machine = Machine(llm, free=100, share=0.05)
    fixed = SamplingParams(seed=1, max_tokens=20, regex="[a-z]{3}QWERTYUIOP[a-z]{3}")
    with host_reads() as reads:
        results = llm.generate(PROMPTS[:3], [fixed, *MIXED[1:3]])
    assert reads == ["cpu"] * len(machine.fed)
    assert results[0].outputs[0].accepted_tokens > 5 < results[2].outputs[0].drafted_tokens


def test_a_history_is_sent_to_the_device_once(device, target, monkeypatch):
    sent, as_tensor = [], running_batch.as_tensor
    monkeypatch.setattr(running_batch, "as_tensor", lambda *x: sent.append(x[0]) or as_tensor(*x))
    params = [SamplingParams(max_tokens=n, repetition_penalty=2, **NARROW) for n in (20, 3, 3, 3)]
    load(target, device, max_batch_size=2).generate([[5] * 400, [6], [7], [8]], params)
    assert sum(len(each) >= 400 for each in sent) == 1
