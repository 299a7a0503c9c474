"""No draft, batch, cache or backend fault changes a constrained text."""

import json

import jsonschema
import pytest

from engine import LLM, SamplingParams
from engine.sampling import cpu
from engine.structured.constraint import Constraint
from tests import tiny
from tests.command import run
from tests.host_reads import host_reads
from tests.sampling.test_gate import break_backend
from tests.spec_decode.clock import Machine
from tests.structured.constraints import CONSTRAINTS, TICKET, assert_fits

# The prompt spells keys of the schema, so that ngram drafts what is legal and what is not.
PROMPT = '{"do": "ab-1 ab-1 ", "now": yes and no, "summary": 1}'
MIXED = [
    SamplingParams(seed=5, n=2, max_tokens=300, frequency_penalty=0.1, logprobs=1, **form)
    for form in CONSTRAINTS
]
MIXED.insert(1, SamplingParams(seed=5, max_tokens=40, ignore_eos=True))
PROMPTS = [PROMPT] * len(MIXED)


def assert_all_fit(results):
    for result, form in zip([results[0], *results[2:]], CONSTRAINTS, strict=True):
        assert_fits([result], **form)


@pytest.fixture(scope="module")
def expected(plain):
    results = [plain.generate(PROMPT, params)[0] for params in MIXED]
    assert_all_fit(results)
    return results


@pytest.fixture(params=["model", "self", "ngram"])
def kind(request, draft):
    return draft if request.param == "model" else request.param


@pytest.mark.parametrize("length", [1, 6, "auto"])
def test_every_draft_gives_the_plain_text_and_logprobs(target, kind, length, expected):
    llm = tiny.load(target, draft=kind, draft_tokens=length)
    Machine(llm, free=1000, share=0.05)
    alone = [llm.generate(PROMPT, params)[0] for params in MIXED]
    for results in (alone, llm.generate(PROMPTS, MIXED)):
        assert tiny.essence(results) == tiny.essence(expected)
        assert results[0].outputs[1].logprobs == expected[0].outputs[1].logprobs
    assert alone[0].outputs[0].accepted_tokens > 0 < llm.stats.reused_tokens


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_preempted_sequence_keeps_its_place_in_the_grammar(target, kind, prefix_cache, expected):
    options = {"draft_tokens": 3, "kv_cache_tokens": 368, "prefix_cache": prefix_cache}
    llm = tiny.load(target, draft=kind, **options)
    pool, unfinished = llm._engine.loop.block_manager, []
    release = pool.release
    pool.release = lambda each: unfinished.append(not each.finish_reason) or release(each)
    assert tiny.essence(llm.generate(PROMPTS * 2, MIXED * 2)) == tiny.essence(expected * 2)
    assert any(unfinished)


def test_a_perfect_draft_is_steered_so_that_all_of_it_is_accepted(target):
    llm = tiny.with_perfect_draft(target, draft_tokens=5)
    llm.generate(PROMPT, MIXED[0])
    assert llm.stats.accepted_tokens == llm.stats.drafted_tokens > 0.8 * llm.stats.generated_tokens


def test_candidates_never_accept_what_the_grammar_forbids(target, kind):
    llm = tiny.load(target, draft=kind, verify="candidates", candidate_window=tiny.VOCAB_SIZE)
    assert_all_fit(llm.generate(PROMPTS, MIXED))
    assert llm.stats.accepted_tokens > 0


@pytest.mark.parametrize("whose", ["target", "draft"])
def test_a_row_that_is_drawn_again_keeps_its_mask(target, draft, whose, expected, monkeypatch):
    llm = tiny.load(target, draft=draft, draft_tokens=3)
    break_backend(monkeypatch, cpu, -1, whose)
    with pytest.warns(RuntimeWarning, match="the cpu sampler returned"):
        assert tiny.essence(llm.generate(PROMPTS[1:], MIXED[1:])) == tiny.essence(expected[1:])


@pytest.mark.parametrize("verify", ["exact", "candidates"])
def test_the_cuda_backend_waits_twice_a_step_at_most(device, target, draft, verify, expected):
    options = {"draft_tokens": 3, "verify": verify, "candidate_window": tiny.VOCAB_SIZE}
    llm = LLM(target, device=device, dtype="float32", draft=draft, **options)
    steps = tiny.embedded(llm)
    with host_reads() as reads:
        results = llm.generate(PROMPTS, MIXED)
    assert_all_fit(results)
    assert (llm.stats.sampler_backend, llm.stats.illegal_ids) == ("cuda", 0)
    assert llm.stats.accepted_tokens > 0
    assert len(reads) <= 3 * len(steps)  # one of them is `embedded` itself
    if verify == "exact":
        assert tiny.essence(results) == tiny.essence(expected)


class GivesUpAfter:
    """llguidance's matcher, which goes into its error state after this token."""

    def __init__(self, matcher, token):
        self._matcher, self._token = matcher, token

    def __getattr__(self, name):
        return getattr(self._matcher, name)

    def consume_token(self, token):
        self._matcher.consume_token(tiny.TURN if token == self._token else token)


def test_a_matcher_that_gives_up_on_a_drafted_token_fails_nothing(plain, copying, monkeypatch):
    a, b = plain.tokenizer.encode("ab", add_special_tokens=False)
    params = SamplingParams(regex="[ab]{20}", logit_bias={b: -1e6}, seed=1)
    restart, restarts = Constraint._restart, []

    def restart_brittle(constraint):
        restart(constraint)
        constraint._matcher = GivesUpAfter(constraint._matcher, b)
        restarts.append(True)

    monkeypatch.setattr(Constraint, "_restart", restart_brittle)
    assert tiny.ids(copying.generate("aaab aab ab", params)) == [[a] * 20]
    assert len(restarts) > 1


@pytest.mark.parametrize("count", [40, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_all_rows_validate_and_are_the_same_with_a_draft(target, draft, tmp_path, capfd, count):
    rows, schema = tmp_path / "rows.jsonl", tmp_path / "answer.json"
    rows.write_text("".join(f'{{"prompt": "Ticket {number}"}}\n' for number in range(count)))
    schema.write_text(json.dumps(TICKET, indent=2))
    call = ["--model", target, "--device", "cpu", "--input", rows, "--json-schema", schema]
    call += ["--max-tokens", 300]
    plain = run(capfd, *call)
    texts = [record["outputs"][0]["text"] for record in plain.records]
    assert (plain.status, len(texts)) == (0, count)
    assert len(set(texts)) > 0.95 * count
    validator = jsonschema.Draft202012Validator(TICKET)
    for text in texts:
        validator.validate(json.loads(text))
    drafted = run(capfd, *call, "--draft", draft, "--draft-tokens", 4)
    assert "drafted tokens accepted" in drafted.err
    assert drafted.out == plain.out
