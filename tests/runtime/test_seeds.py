"""A seed names a text."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine import SamplingParams
from engine.options.seeds import row_seed, sample_key
from engine.sampling import SamplingBatch, sample
from tests import tiny

PROMPTS = ["Once upon a time", "The capital of France is", "def main():", "A"]


def test_keys_and_row_seeds_are_the_known_ones(known_answers):
    key, row = known_answers["engine_key"], known_answers["row_seed"]
    assert sample_key(key["seed"], key["prompt_ids"], key["index"]) == key["key"]
    assert row_seed(row["job_seed"], row["id"]) == row["seed"]


def test_the_engine_draws_what_a_loop_by_hand_draws_with_the_same_key(llm, target):
    settings = {"top_p": 0.9, "repetition_penalty": 1.3, "ignore_eos": True, "max_tokens": 20}
    outputs = llm.generate([[5, 6, 7]], SamplingParams(seed=7, n=2, **settings))[0].outputs
    model = AutoModelForCausalLM.from_pretrained(target)
    for index, output in enumerate(outputs):
        tokens = [5, 6, 7]
        params = SamplingParams(seed=sample_key(7, tokens, index), **settings)
        batch = SamplingBatch([params], [tokens])
        for _ in range(20):
            logits = model(torch.tensor([tokens])).logits[:, -1]
            drawn = sample(logits, batch, backend="reference").token_ids
            batch.append(drawn)
            tokens += drawn.tolist()
        assert output.token_ids == tokens[3:]


def test_gpt2_gives_one_text_alone_in_a_batch_and_with_a_draft(gpt2, gpt2_with_draft):
    params = SamplingParams(temperature=0.8, top_p=0.95, seed=7, max_tokens=20)
    alone = tiny.essence([gpt2.generate(prompt, params)[0] for prompt in PROMPTS])
    assert tiny.essence(gpt2.generate(PROMPTS, params)) == alone
    drafted = gpt2_with_draft.generate(PROMPTS, params)
    assert tiny.essence(drafted) == alone
    outputs = [result.outputs[0] for result in drafted]
    assert 0 < sum(o.accepted_tokens for o in outputs) < sum(o.drafted_tokens for o in outputs)


def test_one_seed_gives_four_different_samples_and_the_same_four_again(llm):
    params = SamplingParams(seed=1, n=4, max_tokens=12)
    samples = tiny.ids(llm.generate("Once", params))
    assert len({tuple(each) for each in samples}) == 4
    assert tiny.ids(llm.generate("Once", params)) == samples


def test_a_request_with_no_seed_reports_one_that_repeats_it(llm):
    first, second = llm.generate(["Once", "Once"], SamplingParams(max_tokens=12))
    assert first.seed != second.seed
    assert 0 <= first.seed < 2**53
    again = llm.generate("Once", SamplingParams(max_tokens=12, seed=first.seed))
    assert tiny.essence(again) == tiny.essence([first])


@pytest.mark.parametrize("seed", [2**63, 2**64 - 1])
def test_the_largest_seeds_run(plain, seed):
    result = plain.generate("Once", SamplingParams(seed=seed, max_tokens=2))[0]
    assert (result.seed, result.error) == (seed, None)


def test_the_reference_backend_gives_the_same_text(plain, target):
    reference = tiny.load(target, sampler="reference")
    params = SamplingParams(seed=2, top_k=20, frequency_penalty=0.5, max_tokens=20)
    assert (plain.stats.sampler_backend, reference.stats.sampler_backend) == ("cpu", "reference")
    assert tiny.ids(reference.generate(PROMPTS, params)) == tiny.ids(
        plain.generate(PROMPTS, params)
    )
