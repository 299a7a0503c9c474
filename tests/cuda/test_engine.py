"""The whole engine on the `cuda` backend."""

import contextlib
import functools
import random
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch

from engine import LLM, SamplingParams
from engine.modeling.forward_batch import STEP_SIZES, StepSize
from engine.options.engine import EngineOptions
from engine.runtime.config import EngineConfig
from engine.sampling import cuda
from tests import fake_gpu, families, tiny
from tests.modeling import gguf_models

SIZES = {"vocab_size": 50, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 16}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"num_hidden_layers": 2},
    "qwen3": {},
    "gpt2": {"tie_word_embeddings": False},
}
LONG = random.Random(0).choices(range(3, 50), k=700)
LOAD = {"device": "cuda", "kv_cache_tokens": 4096}


def saved(folder, family="llama", dtype=torch.float32, **changes):
    changes = SIZES | {"num_hidden_layers": 1} | FAMILIES.get(family, {}) | changes
    model = tiny.blurred(tiny.model(family, **changes))
    return tiny.save(model.to(dtype), folder)


def prompts(gpu):
    """The longest spans three of attention's runs of keys."""
    return [LONG[: 31 if gpu else 700], [7], [8, 9, 8]]


def bits(results):
    outputs = [result.outputs[0] for result in results]
    spelled = [[{x: y.logprob.hex() for x, y in at.items()} for at in o.logprobs] for o in outputs]
    return [each.token_ids for each in outputs], spelled


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((family, torch.float32) for family in FAMILIES),
        ("llama", torch.bfloat16),
        pytest.param("gpt2", torch.float16, marks=pytest.mark.exhaustive),
    ],
)
def test_a_family_gives_the_cpus_tokens_and_the_same_bits_however_it_is_run(
    gpu, tmp_path, family, dtype
):
    folder, texts = saved(tmp_path, family, dtype), prompts(gpu)
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=3)
    llm = LLM(folder, draft=folder, draft_tokens=2, prefix_cache=False, **LOAD)
    assert (llm.stats.model_backend, llm.stats.sampler_backend) == ("cuda", "cuda")
    loop = llm._engine.loop
    drafted = llm.generate(texts, params)
    assert llm.stats.accepted_tokens == llm.stats.drafted_tokens == 6

    loop.draft_tokens = 0
    assert bits([llm.generate([text], params)[0] for text in texts]) == bits(drafted)
    loop.size = loop.size._replace(tokens=7)
    assert bits(llm.generate(texts, params)) == bits(drafted)

    on_cpu = tiny.load(folder).generate(texts, params)
    firsts = [[x.outputs[0].logprobs[0].popitem()[1].logprob for x in y] for y in (drafted, on_cpu)]
    assert firsts[0] == pytest.approx(firsts[1], abs=1e-4 if dtype == torch.float32 else 0.2)
    assert dtype != torch.float32 or tiny.ids(drafted) == tiny.ids(on_cpu)


def newer(name, folder, dtype=torch.float32):
    sizes = SIZES | {"num_key_value_heads": 1, "intermediate_size": 24, "head_dim": 8}
    network = families.model(name, **sizes).to(dtype)
    return network, families.save(name, network, folder)


USUAL = "gemma4", "gpt_oss", "ministral3", "qwen3_5_moe"
NEWER = [
    pytest.param(x, marks=() if x in USUAL else pytest.mark.exhaustive) for x in families.FAMILIES
]


@pytest.mark.parametrize("name", NEWER)
def test_a_newer_family_has_transformers_logprobs(gpu, tmp_path, name):
    network, folder = newer(name, tmp_path)
    llm = LLM(folder, **LOAD)
    assert llm.stats.model_backend == "cuda"
    assert families.distance(llm, network, LONG[: 34 if gpu else 300], 2) < 1e-4


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5",
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("gemma4", "gpt_oss", "lfm2")),
    ],
)
def test_windows_and_recurrent_state_keep_their_bits_through_drafts_and_prefix_hits(
    gpu, tmp_path, name
):
    _, folder = newer(name, tmp_path, torch.bfloat16)
    texts = [LONG[: 17 if name == "qwen3_5" else 35], [8, 9, 8, 7, 8]]
    params = SamplingParams(seed=1, max_tokens=6, allowed_token_ids=[7, 8, 9], logprobs=2)
    llm = LLM(folder, draft="ngram", draft_tokens=2, **LOAD)
    drafted = bits(llm.generate(texts, params))
    assert 0 < llm.stats.accepted_tokens < llm.stats.drafted_tokens
    llm._engine.loop.draft_tokens = 0
    assert bits([llm.generate([text], params)[0] for text in texts]) == drafted
    assert llm.stats.reused_tokens >= 16


@pytest.mark.parametrize("draft", ["poor", pytest.param("ngram", marks=pytest.mark.exhaustive)])
def test_a_seeds_text_outlasts_a_poor_draft_preemption_and_a_prefix_hit(gpu, tmp_path, draft):
    folder = saved(tmp_path / "target", dtype=torch.bfloat16)
    if draft == "poor":
        draft = saved(tmp_path / "draft", dtype=torch.bfloat16, initializer_range=0.2)
    texts = [LONG[:20], [*LONG[:17], 5], [8, 9, 8]]
    settings = {"allowed_token_ids": [7, 8, 9], "repetition_penalty": 1.2, "logprobs": 2}
    params = SamplingParams(seed=1, max_tokens=14, **settings)
    expected = bits(LLM(folder, **LOAD).generate(texts, params))
    llm = LLM(folder, draft=draft, draft_tokens=3, **LOAD | {"kv_cache_tokens": 64})
    assert bits(llm.generate(texts, params)) == expected
    assert 0 < llm.stats.accepted_tokens < llm.stats.drafted_tokens
    assert llm.stats.reused_tokens > 0


def test_a_prompt_is_scored_a_bounded_part_at_a_time_with_the_bits_it_was_drawn_with(gpu, tmp_path):
    llm = LLM(saved(tmp_path, dtype=torch.bfloat16), **LOAD)
    params = SamplingParams(seed=1, max_tokens=3, ignore_eos=True, logprobs=40)
    (drawn,) = llm.generate([LONG[:20]], params)[0].outputs
    llm._engine.loop.size, rows = StepSize(4, 64, 16), []
    tiny.after_each_pass(llm, lambda batch: rows.append(len(batch.logit_indices)))
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=40)
    results = llm.generate([LONG[:20] + drawn.token_ids] * 2, scoring)
    assert [each.prompt_logprobs[-3:] for each in results] == [drawn.logprobs] * 2
    assert max(rows) <= 16 + 1 and sum(rows) == 44


def test_a_row_that_is_drawn_again_finds_its_logits_unchanged(gpu, tmp_path, monkeypatch):
    folder, params = saved(tmp_path), SamplingParams(seed=2, max_tokens=4, logprobs=1)
    llm, sound = LLM(folder, draft=folder, draft_tokens=2, **LOAD), cuda.sample_rows
    expected = bits(llm.generate([[5], [6]], params))
    monkeypatch.setattr(cuda, "sample_rows", lambda *x: (sound(*x), x[4].token_ids.fill_(-1)))
    with pytest.warns(RuntimeWarning, match="the cuda sampler returned token id -1"):
        assert bits(llm.generate([[5], [6]], params)) == expected


def test_a_nan_fails_its_own_request_alone(gpu, tmp_path):
    model = tiny.with_nan_embedding(tiny.model(**SIZES), 9)
    llm = LLM(tiny.save(model, tmp_path), prefix_cache=False, **LOAD)
    params = SamplingParams(seed=1, max_tokens=3, banned_token_ids=[9], logprobs=0)
    expected = bits(llm.generate([[5, 6]], params))
    failed, sound = llm.generate([[5, 9, 7], [5, 6]], params)
    assert "BAD_LOGITS" in failed.error
    assert bits([sound]) == expected == bits(llm.generate([[5, 6]], params))


def calls_of_each_step(llm, fake, texts, params):
    steps, step = [], llm._engine.loop.decode_step

    def run(batch):
        fake.calls.clear()
        outputs = step.run(batch)
        steps.append(Counter(fake.calls))
        return outputs

    llm._engine.loop.decode_step = mock.Mock(run=run)
    llm.generate(texts, params)
    return steps


@pytest.fixture
def hollow(fake, monkeypatch):
    """A fake GPU whose model computes nothing, for steps of any size."""
    monkeypatch.setitem(STEP_SIZES, "cuda", StepSize(256, 4096, 16))
    fake.runs, fake.fresh_byte = {"logprobs"}.__contains__, 0
    return fake


@pytest.mark.parametrize(("layers", "rows"), [(1, 1), (12, 200)])
def test_a_decode_step_is_a_replay_a_sampler_launch_a_wait_and_20_calls(
    hollow, tmp_path, layers, rows
):
    llm = LLM(saved(tmp_path, num_hidden_layers=layers), **LOAD)
    settings = {"max_tokens": 3, "ignore_eos": True, "top_p": 0.9, "repetition_penalty": 1.1}
    params = [SamplingParams(seed=x, logprobs=(x + 2) % 3, **settings) for x in range(rows)]
    _, *steps = calls_of_each_step(llm, hollow, [[5, 6]] * rows, params)
    assert len(steps) == 2
    for calls in steps:
        assert [calls.pop(name) for name in ("replay", "sampler", "wait", "logprobs")] == [1] * 4
        assert calls.total() + 1 <= 20, calls  # the logprobs' launch counts too


def test_draft_and_verify_passes_are_replays_whose_calls_do_not_grow_with_the_rows(
    hollow, tmp_path
):
    folder = saved(tmp_path)
    params = SamplingParams(seed=1, max_tokens=12, ignore_eos=True)
    load = functools.partial(LLM, folder, draft=folder, draft_tokens=3, **LOAD)
    few, many = (calls_of_each_step(load(), hollow, [[5]] * n, params)[1] for n in (2, 60))
    assert few == many
    assert [few[name] for name in ("replay", "sampler", "wait", "linear")] == [4, 4, 1, 0]


@pytest.mark.parametrize(("verify", "rows"), [("exact", 240), ("candidates", 480)])
def test_a_large_batch_drafts_only_what_a_graph_holds_unless_its_text_would_change(
    hollow, tmp_path, verify, rows
):
    llm = LLM(saved(tmp_path), draft="ngram", draft_tokens=7, verify=verify, **LOAD)
    passes = []
    tiny.after_each_pass(llm, lambda batch: passes.append(len(batch.logit_indices)))
    llm.generate([[5, 5]] * 60, SamplingParams(max_tokens=8, allowed_token_ids=[5]))
    assert max(passes) == rows


@pytest.mark.gpu
def test_torch_itself_sees_one_wait_a_step(tmp_path):
    llm = LLM(folder := saved(tmp_path), draft=folder, draft_tokens=3, **LOAD)
    params = SamplingParams(seed=1, max_tokens=20, logprobs=2, frequency_penalty=1)
    steps = []
    tiny.after_each_pass(llm, steps.append)
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        contextlib.ExitStack() as s,
    ):
        s.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("warn")
        llm.generate([[5], LONG[:40]], params)
    waits = [each for each in caught if "called a synchronizing" in str(each.message)]
    assert len(waits) == len(steps), {(each.filename, each.lineno) for each in waits}


@pytest.mark.parametrize(("memory", "size"), [(24, (256, 4096)), (80, (1024, 16_384))])
def test_a_step_is_sized_by_the_gpu(tmp_path, memory, size):
    with fake_gpu.installed() as gpu:
        gpu.memory, options = memory << 30, EngineOptions(model=saved(tmp_path))
        assert EngineConfig(options).step_size[:2] == size
        assert EngineConfig(options.changed({"max_batch_size": 3})).step_size[:2] == (3, size[1])
        assert EngineConfig(options.changed({"device": "cpu"})).step_size[:2] == (64, 512)


@pytest.mark.parametrize(
    ("family", "backend"), [("qwen3", "reference"), ("gemma2", "transformers")]
)
def test_the_other_backends_run_with_the_triton_attention(gpu, tmp_path, family, backend):
    folder = saved(tmp_path, family, **{"sliding_window": 9} if family == "gemma2" else {})
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=2)
    llm = LLM(folder, model_backend=backend, **LOAD)
    assert type(tiny.runner_of(llm).kv_cache).__name__ == "TritonKVCache"
    expected = tiny.ids(tiny.load(folder).generate(prompts(gpu), params))
    assert tiny.ids(llm.generate(prompts(gpu), params)) == expected


def test_with_no_cuda_sampler_the_cpu_kernel_draws_the_same_text_and_says_so(
    gpu, tmp_path, monkeypatch
):
    folder = saved(tmp_path)
    params = SamplingParams(seed=1, max_tokens=5, top_p=0.9, frequency_penalty=1, logprobs=1)
    load = functools.partial(LLM, folder, draft=folder, draft_tokens=2, **LOAD)
    expected = bits(load().generate([[5], [6, 7]], params))
    monkeypatch.setattr(cuda, "why_unusable", lambda device: "cannot run: no NVRTC")
    with pytest.warns(RuntimeWarning, match="cpu sampler on a host copy.*no NVRTC"):
        llm = load()
    assert bits(llm.generate([[5], [6, 7]], params)) == expected
    assert llm.stats.sampler_backend == "cpu"


def test_labels_go_on_from_a_copy_of_their_prompts_last_block(gpu, tmp_path):
    made = tiny.byte_tokenizer()
    folder = saved(tmp_path, vocab_size=len(made))
    made.save_pretrained(folder)
    llm, params = LLM(folder, **LOAD), SamplingParams(labels=["a", "bc"], logprobs=0)
    ours, on_cpu = (x.generate(LONG[:20], params)[0].outputs[0] for x in (llm, tiny.load(folder)))
    assert ours.label_probs == pytest.approx(on_cpu.label_probs, rel=1e-3)
    assert llm.stats.reused_tokens == 19


def test_a_gpu_widens_a_quantized_file_and_its_cache_follows_dtype(gpu):
    file = str(gguf_models.path("qwen3"))
    llm = LLM(file, dtype="float32", **LOAD)
    assert llm.stats.model_backend == "cuda"
    assert families.distance(llm, gguf_models.model("qwen3"), [5, 6, 7], 1) < 1e-4
    with pytest.raises(ValueError, match="on a GPU the cache follows dtype, which is bfloat16"):
        LLM(file, kv_cache_dtype="float32", **LOAD)


def test_auto_takes_the_cpu_for_a_file_that_would_not_fit_once_widened():
    options = EngineOptions(model=str(gguf_models.path("qwen3")))
    with fake_gpu.installed() as gpu:
        gpu.memory = 40_000
        with pytest.warns(RuntimeWarning, match="running on the CPU, since a GPU widens model"):
            config = EngineConfig(options)
        assert (config.target.backend.name, config.target.cache_dtype) == ("cpu", torch.float16)
        with pytest.raises(ValueError, match=r"a GPU widens model .* to bfloat16, which takes"):
            EngineConfig(options.changed({"device": "cuda"}))
