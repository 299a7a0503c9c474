"""Draft heads on the `cuda` backend."""

import pytest

from engine import LLM, SamplingParams
from engine.modeling.backends.cuda import check, first_use
from tests import heads, tiny
from tests.cuda.test_engine import LOAD, LONG, SIZES, calls_of_each_step, hollow  # noqa: F401

SMALL = SIZES | {"intermediate_size": 24, "head_dim": 8}
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 5, "centroid_intermediate_top_k": 4}


@pytest.fixture(scope="module", params=["qwen3_5", "gemma4"])
def pair(request, tmp_path_factory):
    return heads.Pair(request.param, tmp_path_factory.mktemp("pair"), CLUSTERS, **SMALL)


def test_drafts_have_transformers_logits_and_the_text_is_the_cpus(pair, gpu):
    llm, texts = LLM(pair.folder, **pair.options | LOAD), [LONG[:17]]
    params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
    drafts = heads.watch_drafts(llm)
    assert tiny.ids(llm.generate(texts, params)) == tiny.ids(pair.load().generate(texts, params))
    assert llm.stats.model_backend == "cuda"
    heads.assert_as_transformers(drafts, pair.target, pair.head)


def test_a_step_with_a_head_is_replays_and_one_wait(pair, hollow):  # noqa: F811
    llm = LLM(pair.folder, **pair.options | LOAD)
    params = SamplingParams(seed=1, max_tokens=9, ignore_eos=True)
    calls = calls_of_each_step(llm, hollow, [[5, 6]] * 3, params)[1]
    assert [calls[name] for name in ("replay", "sampler", "wait", "linear")] == [4, 4, 1, 0]


@pytest.mark.exhaustive
def test_sound_kernels_pass_the_check_of_a_head(pair, fake, monkeypatch):
    monkeypatch.setattr(first_use, "run_child", lambda job: check.verdict(job).encode())
    LLM(pair.folder, model_backend="cuda", max_model_len=34, **pair.options | LOAD)


def test_auto_leaves_out_a_head_whose_kernels_fail_their_check(hollow, tmp_path, monkeypatch):  # noqa: F811
    folder = heads.Pair("qwen3_5", tmp_path, **SMALL).folder
    monkeypatch.setattr(first_use, "run_child", lambda job: b"wrong" * (b"mtp.fc" in job))
    with pytest.warns(RuntimeWarning, match="without the model's mtp head.*their check: wrong"):
        llm = LLM(folder, **LOAD)
    assert (llm.stats.model_backend, llm._engine.loop.drafter.model) == ("cuda", None)
