"""draft: auto drafts from the job and the grammar, and proposers work together."""

import itertools
from dataclasses import replace

import pytest

from engine import LLM, SamplingParams
from engine.errors import InputError
from engine.system.native import UnavailableError
from tests import reciting, tiny
from tests.spec_decode.clock import Machine, RecordedMachine

PROMPT = [5, 6, 7]
# No token comes twice, so a text has nothing of its own to copy.
UNIQUE = SamplingParams(seed=1, max_tokens=60, ignore_eos=True, presence_penalty=100)


def load(folder, **options):
    llm = LLM(folder, device="cpu", **options)
    return llm, Machine(llm, free=30)


def output(llm, params=UNIQUE, prompt=PROMPT):
    return llm.generate([prompt], params)[0].outputs[0]


@pytest.mark.parametrize("options", [{}, {"draft": "ngram"}], ids=str)
def test_a_row_drafts_from_what_an_earlier_row_wrote(target, plain, options):
    llm, machine = load(target, **options)
    first, second = output(llm), output(llm)
    assert first.token_ids == second.token_ids == output(plain).token_ids
    assert first.accepted_tokens < 3
    assert second.accepted_tokens > 45
    assert len(machine.fed) < 60 + 15


@pytest.mark.parametrize(
    "options",
    [
        {"draft": "none"},
        {"draft": None},
        {"draft_tokens": 0},
        {"verify": "candidates"},
        {"model_backend": "reference"},
        {"model_backend": "transformers"},
    ],
    ids=str,
)
def test_it_drafts_nothing_if_told_or_where_that_could_change_a_text(target, options):
    llm, _ = load(target, **options)
    output(llm, SamplingParams(max_tokens=20, allowed_token_ids=[5]))
    assert llm.stats.drafted_tokens == 0


@pytest.mark.parametrize("options", [{"verify": "candidates"}, {"model_backend": "reference"}])
def test_where_a_draft_can_change_a_text_ngram_sees_no_other(target, options):
    llm, _ = load(target, draft="ngram", draft_tokens=4, **options)
    params = SamplingParams(seed=1, max_tokens=12, allowed_token_ids=range(5, 12))
    first = output(llm, params)
    output(llm, replace(params, seed=2))
    second = output(llm, params)
    assert first.drafted_tokens > 0
    assert (first.token_ids, first.drafted_tokens) == (second.token_ids, second.drafted_tokens)


def test_with_no_compiled_index_it_says_so_and_looks_in_each_text_alone(target, monkeypatch):
    def missing():
        raise UnavailableError("the lookup library is not built")

    monkeypatch.setattr("engine.spec_decode.suffix_index.lookup_library", missing)
    with pytest.warns(RuntimeWarning, match="drafts only from itself, since the lookup library"):
        llm, _ = load(target)
    assert output(llm, SamplingParams(max_tokens=30, allowed_token_ids=[5])).accepted_tokens > 15


@pytest.mark.parametrize(
    "constraint",
    [
        {"choices": ["a quick brown fox jumps over", "the lazy dog sleeps on and on"]},
        {"regex": "[ab]: QWERTYUIOPASDFGHJKL[0-9]"},
        {"json_schema": {"properties": {"qwertyuiop": {"const": 1}}, "required": ["qwertyuiop"]}},
    ],
    ids=lambda each: next(iter(each)),
)
def test_what_a_grammar_fixes_is_drafted_the_first_time(target, plain, constraint):
    if schema := constraint.get("json_schema"):
        schema |= {"type": "object", "additionalProperties": False}
    (llm, machine), params = load(target), SamplingParams(seed=1, max_tokens=60, **constraint)
    own = output(llm, params)
    assert own.token_ids == output(plain, params).token_ids
    assert len(machine.fed) <= 4 < len(own.token_ids) / 2


def test_the_model_drafts_where_the_lookup_has_nothing(target, plain):
    llm, _ = load(target, draft=target, draft_quantize="none")
    passes = tiny.embedded(llm, "draft")
    assert output(llm).accepted_tokens > 40 < len(passes)
    passes.clear()
    assert output(llm).accepted_tokens > 40 > 3 * len(passes)


def test_sequences_of_one_step_take_different_proposers(target, plain):
    llm, _ = load(target, draft=target, draft_quantize="none")
    drafter, kinds = llm._engine.loop.drafter, []
    observe = drafter.observe

    def noted(batch, outputs):
        kinds.append([bool(each.draft) for each in batch if each.lookahead])
        observe(batch, outputs)

    drafter.observe = noted
    free = replace(UNIQUE, logprobs=1)
    params = [free, replace(free, regex="(QWERTYUIOP){5}[a-z]{5}"), replace(free, seed=2)]
    mixed, expected = (each.generate([PROMPT * 4] * 3, params) for each in (llm, plain))
    assert [False, True, False] in kinds
    assert tiny.essence(mixed) == tiny.essence(expected)
    assert [x.outputs[0].logprobs for x in mixed] == [x.outputs[0].logprobs for x in expected]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_token_that_broke_another_row_does_no_harm_as_a_draft(tmp_path, family):
    folder = tiny.save(tiny.with_nan_embedding(tiny.model(family), 9), tmp_path)
    params = replace(UNIQUE, banned_token_ids=[9], max_tokens=30, logprobs=0)
    expected, (llm, _) = output(tiny.load(folder), params), load(folder)
    index = llm._engine.loop.drafter.proposers[1]._index
    index.extend(index.text(), [*PROMPT, *expected.token_ids[:12], 9, 9, 9])
    fed, own = tiny.embedded(llm), output(llm, params)
    assert any(9 in each for each in fed)
    assert (own.token_ids, own.logprobs) == (expected.token_ids, expected.logprobs)


def test_no_sequence_waits_for_room_that_is_kept_for_drafts(target):
    params = SamplingParams(max_tokens=13, ignore_eos=True, allowed_token_ids=[5, 6], n=4)
    llm, machine = load(target, kv_cache_tokens=64)
    llm.generate([PROMPT], params)
    assert machine.fed[:2] == [12, 4]


def test_offers_that_cost_more_than_they_save_are_seldom_asked_for(target):
    llm, machine = load(target)
    proposer, asked = llm._engine.loop.drafter.proposers[0], []
    offer = proposer.offer

    def slow(sequence, most):
        asked.append(True)
        machine.now += 0.2
        return offer(sequence, most)

    proposer.offer = slow
    output(llm, replace(UNIQUE, max_tokens=200))
    assert 5 < len(asked) < 15
    params = SamplingParams(seed=1, regex="QWERTYUIOPASDFGHJKL")
    assert output(llm, params).accepted_tokens > 12


@pytest.mark.parametrize("seed", range(4))
def test_misses_cost_little_and_do_not_stop_the_next_copy(target, seed):
    llm = LLM(target, device="cpu")
    machine = RecordedMachine(llm, "busy", first=20 * seed)
    plain = RecordedMachine(none := tiny.load(target), "busy", first=20 * seed)
    noise = SamplingParams(seed=seed, max_tokens=300, allowed_token_ids=range(5, 9), temperature=50)
    assert output(llm, noise) == output(none, noise)
    assert plain.now / machine.now > 0.97
    assert [output(llm).accepted_tokens for _ in range(2)][1] > 40


def test_lucky_guesses_do_not_slow_a_batch_that_ends_together(target):
    llms = LLM(target, device="cpu"), tiny.load(target)
    own, plain = machines = [Machine(each) for each in llms]
    for machine in machines:  # the milliseconds of SmolLM2-360M on two AVX2 cores
        machine.time = lambda tokens: max(22 + 2 * tokens, 10 + 4.7 * tokens)
    for llm, seed in itertools.product(llms, range(4)):
        noise = SamplingParams(seed=seed, max_tokens=64, allowed_token_ids=[5, 6], temperature=50)
        llm.generate([PROMPT], replace(noise, n=4))
    assert plain.now / own.now > 0.97


def test_a_cache_that_holds_one_window_holds_any_text_as_with_no_draft(tmp_path):
    folder = tiny.save(tiny.model("mistral", sliding_window=20), tmp_path)
    params = SamplingParams(seed=1, max_tokens=100, allowed_token_ids=[5, 6])
    own = output(load(folder, kv_cache_tokens=48)[0], params)
    assert own == output(tiny.load(folder, kv_cache_tokens=48), params)
    assert len(own.token_ids) == 100 and own.accepted_tokens


@pytest.mark.parametrize(("draft", "most"), [("auto", 7), ("ngram", 23)])
def test_recurrent_state_gets_long_drafts_only_if_asked(tmp_path, draft, most):
    llm, machine = load(tiny.save(tiny.model("qwen3_5_text"), tmp_path), draft=draft)
    output(llm, SamplingParams(max_tokens=200, allowed_token_ids=[5]))
    assert max(machine.fed) == most + 1


def test_a_grammar_drafts_where_a_model_of_fixed_length_cannot(target, plain):
    llm, machine = load(target, draft=target, draft_tokens=4)
    llm._engine.loop.drafter.model.early_stop = None  # as on a GPU
    passes, params = tiny.embedded(llm, "draft"), SamplingParams(regex="QWERTYUIOPASDF", seed=1)
    assert output(llm, params) == output(plain, params)
    assert len(machine.fed) <= 4 and not passes


@pytest.mark.parametrize("budget", [None, 0, 9])
@pytest.mark.parametrize("settings", [{}, {"regex": "abcdef"}, {"bad_words": ["hmm h"]}], ids=str)
def test_a_thought_and_its_answer_are_as_with_no_draft(tmp_path, budget, settings):
    reply = "<think>\nhmm hmm hmm hmm\n</think>\n\nYes. Yes. Yes."
    folder = reciting.save(tmp_path, reply, reciting.thinker())
    params = SamplingParams(temperature=0, thinking_budget=budget, max_tokens=60, **settings)
    llm, _ = load(folder)
    expected = tiny.load(folder).chat(reciting.CHAT, params)[0].outputs
    assert [llm.chat(reciting.CHAT, params)[0].outputs for _ in range(2)] == [expected] * 2
    assert llm.stats.accepted_tokens


def test_a_word_that_names_no_model_gets_the_choices(target, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"auto, none, ngram, .* a model: cannot load draft off: "):
        LLM(target, draft="off")
