"""`auto` takes `cuda` only after the check, and the check and the fake GPU catch planted faults."""

import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from engine import LLM, SamplingParams
from engine.modeling.architectures import graph_of
from engine.modeling.backends.cuda import check, distinct, first_use, graphs, kv_cache, tiles
from engine.modeling.backends.cuda.first_use import run_child
from engine.modeling.backends.cuda.kernels import recurrent
from engine.options.engine import EngineOptions
from engine.runtime.config import EngineConfig
from tests import fake_gpu, tiny
from tests.cuda.test_engine import newer, saved
from tests.families import FAMILIES


@pytest.fixture
def folder(tmp_path):
    return saved(tmp_path / "model", max_position_embeddings=34)


@pytest.fixture
def checking(fake, monkeypatch):
    """In this process, since a child would have no fake GPU."""
    monkeypatch.setattr(first_use, "TEXT_TOKENS", 34)
    monkeypatch.setattr(first_use, "run_child", lambda job: check.verdict(job).encode())


def backend_of(folder, **options):
    return EngineConfig(EngineOptions(model=folder, **options)).target.backend.name


def test_sound_kernels_pass(checking, folder):
    assert backend_of(folder, dtype="bfloat16") == "cuda"
    assert isinstance(
        tiny.runner_of(LLM(folder, model_backend="reference")).kv_cache, kv_cache.TritonKVCache
    )


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.exhaustive
def test_sound_kernels_pass_on_each_newer_family(checking, tmp_path, name):
    assert backend_of(newer(name, tmp_path)[1], dtype="bfloat16", max_model_len=34) == "cuda"


@pytest.mark.exhaustive
def test_a_recurrence_that_replays_nothing_fails_the_check(checking, tmp_path, monkeypatch):
    rewritten(monkeypatch, recurrent, "delta_rule", "range(since, end)", "range(start, end)")
    with pytest.raises(ValueError, match=r"a replay of .* differs"):
        backend_of(newer("qwen3_5", tmp_path)[1], model_backend="cuda", max_model_len=34)


def after(patch, owner, name, spoil):
    sound = getattr(owner, name)
    patch.setattr(owner, name, lambda *call: spoil(sound(*call), *call))


def queries_zeroed(patch):
    sound = kv_cache.TritonKVCache.rotate_and_attend

    def zeroed(cache, layer, batch, qkv, *rest):
        return sound(cache, layer, batch, [qkv[0].new_zeros(qkv[0].shape), *qkv[1:]], *rest)

    patch.setattr(kv_cache.TritonKVCache, "rotate_and_attend", zeroed)


def tile_follows_the_batch(patch):
    sound, attend = tiles.attention_tile, kv_cache.TritonKVCache.rotate_and_attend

    def by_batch(cache, layer, batch, *rest):
        keys = 16 if len(batch.token_ids) > 8 else 8
        with mock.patch.object(tiles, "attention_tile", lambda *x: sound(*x)._replace(keys=keys)):
            attend(cache, layer, batch, *rest)

    patch.setattr(kv_cache.TritonKVCache, "rotate_and_attend", by_batch)


def rewritten(patch, module, kernel, old, new):
    """Changes a line of a kernel's source."""
    function = getattr(module, kernel).fn
    source = getattr(module, kernel).src
    assert old in source
    scope = {"tl": SimpleNamespace(constexpr=None)}
    exec(source.replace(old, new), scope)
    patch.setattr(function, "__code__", scope[kernel].__code__)


def padding_unmasked(patch):
    rewritten(patch, kv_cache.attention, "rotate_and_store", "slot >= 0", "slot >= -1")


def padding_in_slot_0(patch):
    rewritten(patch, graphs, "unpack", "at < tokens, -1)", "at < tokens, 0)")


def graph_stores_nothing(patch):
    rewritten(patch, graphs, "unpack", "at < tokens, -1)", "at < 0, -1)")


def graph_reads_an_old_buffer(patch):
    def moved(_, runner, sizes):
        runner.kept, runner._packed = runner._packed, runner._packed.clone()

    after(patch, graphs.GraphRunner, "_capture", moved)


def logprobs_shifted(patch):
    after(patch, check, "logprob_table", lambda table, *_: table + 0.01)


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (queries_zeroed, "the logits in torch.bfloat16 are off by"),
        (tile_follows_the_batch, "a replay of .* differs"),
        (padding_unmasked, "an illegal memory access"),
        (padding_in_slot_0, "a replay of .* differs"),
        (graph_stores_nothing, "a replay of 1 tokens differs"),
        (graph_reads_an_old_buffer, "a replay of 1 tokens differs"),
        (logprobs_shifted, "the logprobs differ"),
    ],
)
def test_a_planted_fault_fails_the_check(checking, folder, monkeypatch, plant, cause):
    plant(monkeypatch)
    with pytest.warns(RuntimeWarning, match=f"slower reference backend.*{cause}"):
        assert backend_of(folder, dtype="bfloat16") == "reference"
    with pytest.raises(ValueError, match=f"^model_backend is cuda, but .*{cause}"):
        backend_of(folder, dtype="bfloat16", model_backend="cuda")


def test_faulty_attention_is_kept_from_the_reference_backend_too(checking, folder, monkeypatch):
    queries_zeroed(monkeypatch)
    params = SamplingParams(temperature=0, max_tokens=4)
    with pytest.warns(RuntimeWarning, match="slower reference"):  # noqa: SIM117
        with pytest.warns(RuntimeWarning, match="slow attention.*off by"):
            llm = LLM(folder)
    expected = tiny.load(folder).generate([[5, 6, 7]], params)
    assert tiny.ids(llm.generate([[5, 6, 7]], params)) == tiny.ids(expected)


def test_the_fake_gpu_finds_a_stale_pointer_in_a_graph(fake, folder):
    llm = LLM(folder)
    runner = tiny.runner_of(llm).model
    runner._logits = runner._logits.clone()
    with pytest.raises(AssertionError, match="stale pointer"):
        llm.generate([[5]])


def test_the_fake_gpu_finds_a_host_tensor_in_a_launch(fake, folder, monkeypatch):
    after(monkeypatch, kv_cache, "_tile_list", lambda _, *call: torch.zeros(9, 4).long())
    with pytest.raises(AssertionError, match="a host tensor reached attend"):
        LLM(folder)


def test_a_verdict_holds_for_one_gpu_triton_dtype_and_shape(fake, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(first_use, "run_child", child := mock.Mock(return_value=b""))

    def runs_for(model=folder, **options):
        child.reset_mock()
        assert backend_of(model, max_model_len=30, **options) == "cuda"
        return child.call_count

    assert [runs_for(), runs_for(), runs_for(dtype="float16")] == [1, 0, 1]
    assert runs_for(saved(tmp_path / "wider", hidden_size=24)) == 1
    monkeypatch.setattr("triton.__version__", "9.9.9")
    assert [runs_for(), runs_for()] == [1, 0]
    fake.properties = SimpleNamespace(**vars(fake_gpu.H100) | {"name": "another"})
    assert [runs_for(), runs_for()] == [1, 0]
    for file in first_use.cache_file("", "").parent.iterdir():
        file.write_bytes(b"")
    assert runs_for() == 1


def test_a_child_that_dies_gives_its_last_words_and_no_verdict(fake, folder, tmp_path, monkeypatch):
    (tmp_path / "dies.py").write_text("raise SystemExit('no C compiler')")
    (tmp_path / "passes.py").write_text("print('a banner\\n')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(first_use, "run_child", run_child)
    monkeypatch.setattr(first_use, "CHILD", "dies")
    with pytest.warns(RuntimeWarning, match="check did not finish: no C compiler"):
        assert backend_of(folder) == "reference"
    monkeypatch.setattr(first_use, "CHILD", "passes")
    assert backend_of(folder) == "cuda"


@pytest.mark.exhaustive
def test_the_child_starts_without_transformers():
    program = f"import sys, {first_use.CHILD}; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("lack", "cause"), [("chip", "is sm_75"), ("triton", "not installed")])
def test_where_triton_cannot_run_auto_says_why(fake, folder, monkeypatch, lack, cause):
    if lack == "chip":
        fake.properties = SimpleNamespace(**vars(fake_gpu.H100) | {"major": 7, "minor": 5})
    else:
        monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(RuntimeWarning, match=f"slower reference backend.*{cause}"):
        assert backend_of(folder) == "reference"


def test_the_checked_model_keeps_each_distinct_layer_once():
    config = AutoConfig.for_model("qwen2", use_sliding_window=True, max_window_layers=20)
    cut, _ = distinct.distinct_layers(graph_of(config))
    assert [layer.params.window for layer in cut.cache_spec.layers] == [None, 4096, 4096]
    assert sum("down_proj" in name for name in cut.weights) == 1
