"""draft: self is the target in fewer bits, and works in the target's cache."""

from dataclasses import replace

import pytest

from engine import SamplingParams
from engine.options.engine import EngineOptions
from engine.runtime.config import EngineConfig
from tests import tiny

PROMPT = list(range(5, 105))
PARAMS = SamplingParams(seed=1, max_tokens=60, ignore_eos=True, logprobs=0)


def test_it_never_reads_a_prompt_or_what_came_while_it_rested(target):
    llm = tiny.load(target, draft="self", draft_tokens=3)
    loop, drafts = llm._engine.loop, tiny.embedded(llm, "draft")
    tiny.after_each_pass(llm, lambda _: setattr(loop, "draft_tokens", 3 - loop.draft_tokens))
    llm.generate([PROMPT], PARAMS)
    assert set(map(len, drafts)) == {1}
    assert llm.stats.accepted_tokens > 0.7 * llm.stats.drafted_tokens


def test_ctrl_c_after_a_draft_step_leaves_none_of_its_numbers_to_the_target(target, plain):
    llm = tiny.load(target, draft="self", draft_tokens=7)
    drafts = tiny.embedded(llm, "draft")

    def interrupt(_):
        if len(drafts) == 30:
            raise KeyboardInterrupt

    tiny.after_each_pass(llm, interrupt, "draft")
    with pytest.raises(KeyboardInterrupt):
        llm.generate([PROMPT], PARAMS)
    longer = PROMPT + tiny.ids(plain.generate([PROMPT], PARAMS))[0]
    one = replace(PARAMS, max_tokens=1)
    assert llm.generate([longer], one) == plain.generate([longer], one)
    assert llm.stats.reused_tokens > len(PROMPT)


def test_it_takes_no_room_from_the_cache_but_that_of_its_weights(target, monkeypatch):
    monkeypatch.setattr("engine.runtime.config.device_memory", lambda _: 20_000_000)
    alone, with_self, with_model = (
        EngineConfig(EngineOptions(model=target, device="cpu", draft=draft))
        .request_builder()
        .capacity.cache_tokens
        for draft in ("none", "self", target)
    )
    assert alone > with_self > 0.99 * alone > 1.9 * with_model


@pytest.mark.parametrize(("model", "copy"), [("int4", "auto"), ("none", "none"), ("int8", "none")])
def test_a_copy_no_smaller_than_the_model_is_the_model_and_warns(target, model, copy):
    options = {"quantize": model, "draft_quantize": copy}
    with pytest.warns(RuntimeWarning, match="draft self cannot pay"):
        llm = tiny.load(target, draft="self", draft_tokens=4, **options)
    assert tiny.runner_of(llm, "draft").model is tiny.runner_of(llm).model
    llm.generate([PROMPT], PARAMS)
    assert 0 < llm.stats.accepted_tokens == llm.stats.drafted_tokens


@pytest.mark.parametrize(
    ("width", "options", "bits"),
    [
        (512, {}, 8),
        (2048, {}, 4),
        (512, {"quantize": "int8"}, 4),
        (2048, {"verify": "candidates"}, 8),
        (2048, {"draft_quantize": "int8"}, 8),
    ],
)
def test_a_large_model_drafts_in_four_bits(folder, width, options, bits):
    layers = 8
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    tiny.edit_config(folder, **sizes)
    config = EngineConfig(EngineOptions(model=str(folder), device="cpu", draft="self", **options))
    weights = layers * 3 * 4 * width**2  # those of attention are few
    assert bits <= 8 * config.draft.backend.weight_bytes / weights < bits + 1.5
