"""A backend that returns garbage changes nothing, and no embedding sees what it returned."""

import pytest

from engine import LLM, SamplingParams
from engine.modeling.forward_batch import SequenceChunk
from engine.sampling import Status, cpu, cuda
from engine.spec_decode.draft_model import DraftModel
from tests import tiny

PROMPTS = ["Once", "Twice"]
PARAMS = SamplingParams(seed=3, max_tokens=12, ignore_eos=True, frequency_penalty=0.5, logprobs=1)
TABLE = "| id | name | price |\n|---|---|---|\n" + "".join(
    f"| {row} | item {row} | {row * 3}.50 |\n" for row in range(50)
)


def break_backend(monkeypatch, module, fault, whose):
    """Makes a native backend write this id, this status, or nothing, for one of the models."""
    sound, propose, drafting = module.sample_rows, DraftModel.propose, []

    def watched_propose(*arguments):
        drafting.append(True)
        proposal = propose(*arguments)
        drafting.clear()
        return proposal

    def faulty(logits, batch, positions, bitmask, out):
        is_broken = whose == ("draft" if drafting else "target")
        if is_broken and fault == "nothing":
            out.token_ids.fill_(5)  # a stale id that looks legal
            return
        sound(logits, batch, positions, bitmask, out)
        if is_broken:
            (out.status.fill_(77) if fault == "status" else out.token_ids.fill_(fault))

    monkeypatch.setattr(DraftModel, "propose", watched_propose)
    monkeypatch.setattr(module, "sample_rows", faulty)


@pytest.fixture(params=["target", "draft"])
def whose(request):
    return request.param


@pytest.fixture(params=[-1, tiny.VOCAB_SIZE, 1057103872, -1062346752, "nothing", "status"])
def assert_no_text_changes(request, whose, target, draft, monkeypatch):
    def check(module, name, device):
        options = {"device": device, "sampler": name, "dtype": "float32"}
        expected = LLM(target, **options).generate(PROMPTS, PARAMS)
        llm = LLM(target, draft=draft, draft_tokens=4, **options)
        calls = [tiny.embedded(llm), tiny.embedded(llm, "draft")]
        break_backend(monkeypatch, module, request.param, whose)
        with pytest.warns(RuntimeWarning, match=f"the {name} sampler returned"):
            results = llm.generate(PROMPTS, PARAMS)
        assert tiny.essence(results) == tiny.essence(expected)
        assert ranks(results) == ranks(expected)
        for model_calls in calls:
            assert model_calls
            assert all(0 <= token < tiny.VOCAB_SIZE for call in model_calls for token in call)
        # Once for each row that was read: all 24 tokens, or one failed draft a step but the last.
        assert llm.stats.illegal_ids == (24 if whose == "target" else 22)

    return check


def ranks(results):
    positions = [each for result in results for each in result.outputs[0].logprobs]
    return [{token: logprob.rank for token, logprob in each.items()} for each in positions]


def test_a_faulty_cpu_backend_changes_no_text(assert_no_text_changes):
    assert_no_text_changes(cpu, "cpu", "cpu")


def test_a_faulty_cuda_backend_changes_no_text(assert_no_text_changes, device):
    assert_no_text_changes(cuda, "cuda", device)


def test_an_id_that_only_the_target_has_does_not_reach_the_draft(tmp_path, monkeypatch):
    target, draft = (tiny.save(tiny.model(vocab_size=n), tmp_path / str(n)) for n in (320, 264))
    llm = tiny.load(target, draft=draft, draft_tokens=4)
    calls = tiny.embedded(llm, "draft")
    break_backend(monkeypatch, cpu, 300, "draft")
    with pytest.warns(RuntimeWarning, match="token id 300"):
        llm.generate([[5]], PARAMS)
    assert max(map(max, calls)) < 264


def test_a_failed_row_ends_its_request_and_keeps_its_earlier_tokens(draft, tmp_path):
    folder = tiny.save(tiny.with_nan_embedding(tiny.model(), 9), tmp_path)
    params = SamplingParams(allowed_token_ids=[8, 9], logit_bias={8: 250}, frequency_penalty=100)
    for llm in (tiny.load(folder), tiny.load(folder, draft=draft, draft_tokens=4)):
        result = llm.generate([[5]], params)[0]
        assert Status.BAD_LOGITS.name in result.error
        assert (tiny.ids([result]), result.outputs[0].finish_reason) == ([[8, 8, 8, 9]], "error")
        assert llm.stats.illegal_ids == 0


def test_the_runner_itself_refuses_an_illegal_id(plain):
    with pytest.raises(RuntimeError, match="-1 got past the gate"):
        tiny.runner_of(plain).forward([SequenceChunk([-1], 0, [0])])


@pytest.mark.exhaustive  # tests/runtime/test_on_device.py has it on a tiny model
def test_a_long_markdown_table_gives_200_legal_ids_and_top_k_1_is_greedy(gpt2):
    shared = {"ignore_eos": True, "max_tokens": 200, "seed": 0}
    params = [SamplingParams(**shared, **own) for own in ({}, {"top_k": 1}, {"temperature": 0})]
    results = gpt2.generate([TABLE] * 3, params)
    sampled, top_1, greedy = tiny.ids(results)
    assert len(results[0].prompt_token_ids) > 512
    assert len(sampled) == len(greedy) == 200
    assert all(0 <= token < 50257 for token in sampled)
    assert top_1 == greedy
    assert gpt2.stats.illegal_ids == 0
