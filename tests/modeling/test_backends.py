"""Which backend runs a model, and that each reads its checkpoint as Transformers does."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama
from transformers.pytorch_utils import Conv1D

from engine import SamplingParams
from engine.modeling.architectures import graph_of
from engine.modeling.backends.cpu.kv_cache import CpuKVCache
from engine.modeling.backends.cpu.matrix import Packer
from engine.modeling.backends.cpu.program import Program
from engine.modeling.backends.reference import Interpreter
from engine.modeling.cache_spec import (
    CacheSize,
)
from engine.modeling.forward_batch import ForwardBatch, SequenceChunk
from engine.modeling.kv_cache import TorchKVCache
from engine.modeling.weights.loader import open_weights
from engine.options.engine import EngineOptions
from engine.runtime.config import EngineConfig
from engine.system import native
from engine.system.pages import Arena
from tests import tiny

CPU = torch.device("cpu")
IDS = [(place * 37 + 5) % tiny.VOCAB_SIZE for place in range(40)]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def logits_of(llm):
    runner = tiny.runner_of(llm)
    first = runner.forward([SequenceChunk(IDS[:23], 0, [2, 0, 1], sampled=20)])
    return torch.cat([first, runner.forward([SequenceChunk(IDS[23:], 23, [2, 0, 1], sampled=17)])])


@torch.no_grad()
def distance(llm, folder, rounded_to=torch.float32):
    """From Transformers' float32 logits, as a share of their size."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for weight in model.parameters():
        weight.copy_(weight.to(rounded_to))
    expected = model(torch.tensor([IDS])).logits[0, 3:]
    return (logits_of(llm) - expected).norm() / expected.norm()


def backend_of(folder, **options):
    """Loaded, so that its sizes are exact."""
    checkpoint = EngineConfig(EngineOptions(model=folder, device="cpu", **options)).target
    checkpoint.load()
    return checkpoint.backend


def saved(folder, family="llama", stored=torch.float32, **changes):
    """Blurred, since biases start at 0 and gains at 1."""
    return tiny.save(tiny.blurred(tiny.model(family, **changes), 0.1).to(stored), folder)


SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
STRAY = {"attention_bias": True, "mlp_bias": True}  # not every family reads these
DEFINED = [
    ("llama", {**STRAY, "head_dim": 20}),
    ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.1, "hidden_act": "swish"}),
    ("llama", {"stored": torch.bfloat16, **rope("linear", factor=3.0)}),
    ("llama", rope("llama3", original_max_position_embeddings=32, **LLAMA3)),
    ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=256)),
    ("qwen2", {**SLIDING, **STRAY, "tie_word_embeddings": True}),
    ("qwen2", {"sliding_window": 5, "head_dim": 12}),
    ("qwen3", {**SLIDING, "layer_types": ["sliding_attention", "full_attention"]}),
    ("qwen3", {"stored": torch.float16, **STRAY}),
    ("mistral", {"sliding_window": 9, "num_key_value_heads": 1}),
    ("mistral", {"sliding_window": None, **STRAY}),
    ("gpt2", {"n_inner": 50, "scale_attn_weights": False, "tie_word_embeddings": False}),
    ("gpt2", {"stored": torch.bfloat16, "reorder_and_upcast_attn": True}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu_pytorch_tanh"}),
    ("gpt2", {"layer_norm_epsilon": 0.1}),
]


@pytest.mark.parametrize(("family", "changes"), DEFINED)
def test_a_definition_gives_transformers_logits_on_every_backend(tmp_path, family, changes):
    saved(tmp_path, family, **changes)
    for asked in ("auto", "cpu", "reference", "transformers"):
        llm = tiny.load(tmp_path, model_backend=asked)
        assert llm.stats.model_backend == ("cpu" if asked == "auto" else asked)
        assert distance(llm, tmp_path) < 2e-5


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"activation_function": "gelu"}),
        ("llama", {"stored": torch.bfloat16, "hidden_act": "gelu"}),
        ("llama", rope("dynamic", factor=2.0)),
        ("gemma", {"stored": torch.float16}),
    ],
)
def test_a_config_that_no_definition_covers_goes_to_transformers(tmp_path, family, changes):
    llm = tiny.load(saved(tmp_path, family, **changes))
    assert llm.stats.model_backend == "transformers"
    assert distance(llm, tmp_path) < 2e-5
    for asked in ("cpu", "reference"):
        with pytest.raises(ValueError, match=f"model_backend is {asked}, but no definition covers"):
            tiny.load(tmp_path, model_backend=asked)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_every_build_gives_transformers_logits(tmp_path, family):
    assert distance(tiny.load(saved(tmp_path, family, torch.bfloat16)), tmp_path) < 2e-5


@torch.no_grad()
def test_a_pass_returns_hidden_states_beside_its_logits(tmp_path):
    model, seen = AutoModelForCausalLM.from_pretrained(saved(tmp_path)), []
    model.model.norm.register_forward_pre_hook(lambda _, given: seen.extend(given))
    model(torch.tensor([IDS]))
    graph = graph_of(model.config)
    weights, _ = open_weights([tmp_path / "model.safetensors"], graph, torch.float32)
    batch = ForwardBatch.of([SequenceChunk(IDS, 0, [0, 1, 2], sampled=3)], tiny.VOCAB_SIZE, CPU)
    program = Program(graph, Packer(weights, {}, Arena()))
    interpreter = Interpreter(graph, weights, torch.float32, CPU)
    for _, hidden in [
        program.run(batch, CpuKVCache(graph.cache_spec, CacheSize(3), torch.float32).memory),
        interpreter.run(batch, TorchKVCache(graph.cache_spec, CacheSize(3), torch.float32, CPU)),
    ]:
        torch.testing.assert_close(hidden, seen[0][0, -3:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
def test_weights_are_held_as_stored_or_narrower(tmp_path, backend):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 64}
    model = tiny.model(initializer_range=0.05, **sizes)
    wide = tiny.save(model, tmp_path / "wide")
    narrow = tiny.save(model.bfloat16(), tmp_path / "narrow")
    for folder, options, size in [
        (wide, {}, 4),
        (wide, {"dtype": "bfloat16"}, 2),
        (narrow, {"dtype": "float32"}, 2),
        (narrow, {"quantize": "int8"}, 1),
    ]:
        held = backend_of(folder, model_backend=backend, **options).weight_bytes
        assert held / model.num_parameters() == pytest.approx(size, abs=0.25)
    llm = tiny.load(narrow, model_backend=backend, quantize="int8")
    assert 1e-3 < distance(llm, narrow) < 0.06


@pytest.mark.parametrize("backend", ["cpu", "reference", "transformers"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_on_a_cpu_a_16_bit_dtype_narrows_wider_weights_and_nothing_else(tmp_path, backend, dtype):
    wide = saved(tmp_path / "wide", attention_bias=True)
    llm = tiny.load(wide, dtype=dtype, model_backend=backend)
    assert distance(llm, wide, dtype) < 2e-5 < distance(llm, wide)
    other = torch.float16 if dtype == torch.bfloat16 else torch.bfloat16
    narrow = saved(tmp_path / "narrow", stored=other)
    assert distance(tiny.load(narrow, dtype=dtype, model_backend=backend), narrow) < 2e-5


def test_a_16_bit_dtype_keeps_the_cpu_backend_and_its_int8(target):
    llm = tiny.load(target, dtype="bfloat16", draft="self", draft_tokens=2)
    llm.generate("Hi", SamplingParams(seed=1, max_tokens=9, ignore_eos=True))
    assert (llm.stats.model_backend, llm.stats.accepted_tokens > 0) == ("cpu", True)


@pytest.mark.parametrize("family", ["gpt2", "opt", "gpt_neox"])
def test_on_a_cpu_transformers_leaves_no_linear_layer_to_torch(tmp_path, family):
    changes = {"activation_function": "relu", "ffn_dim": 64, "word_embed_proj_dim": 32}
    (model,) = tiny.runner_of(tiny.load(saved(tmp_path, family, **changes))).model.args
    assert not any(isinstance(module, torch.nn.Linear | Conv1D) for module in model.modules())


def test_a_model_that_reads_the_weights_of_a_layer_it_calls_is_refused(tmp_path, monkeypatch):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(
        modeling_llama.LlamaMLP, "forward", lambda mlp, x: forward(mlp, x) * mlp.up_proj.weight[0]
    )
    with pytest.raises(ValueError, match="both calls a linear layer and reads its weights"):
        tiny.load(saved(tmp_path, hidden_act="relu"))


@pytest.mark.parametrize(
    "edit",
    [
        lambda w: {name.removeprefix("model."): each for name, each in w.items()},
        lambda w: w | {"lm_head.weight": w["model.embed_tokens.weight"].clone()},
        lambda w: w | {"lm_head.weight": w["model.embed_tokens.weight"].flip(0)},
        lambda w: {name: w[name].half() if "k_proj" in name else w[name].double() for name in w},
    ],
    ids=["no prefix", "a tied head stored twice", "a tied head that differs", "mixed types"],
)
@pytest.mark.filterwarnings("ignore:.*sets tie_word_embeddings")
def test_a_definition_reads_odd_checkpoints_as_transformers_does(tmp_path, edit):
    saved(tmp_path, tie_word_embeddings=True)
    path = tmp_path / "model.safetensors"
    save_file({name: each.clone() for name, each in edit(load_file(path)).items()}, path)
    for backend in ("cpu", "reference"):
        assert distance(tiny.load(tmp_path, model_backend=backend), tmp_path) < 2e-5


@pytest.mark.parametrize(
    ("activation", "backend"), [("silu", "reference"), ("relu", "transformers")]
)
def test_with_no_library_a_model_runs_on_torch_and_warns(folder, monkeypatch, activation, backend):
    tiny.edit_config(folder, hidden_act=activation)
    params = SamplingParams(seed=1, max_tokens=8)
    expected = tiny.ids(tiny.load(folder).generate("Hi", params))
    monkeypatch.setattr(native.importlib.metadata, "distributions", lambda name: [])
    native.cpu_library.cache_clear()
    with pytest.warns(RuntimeWarning, match="torch's slower kernels: .* not built"):
        llm = tiny.load(folder, sampler="reference")
    assert (llm.stats.model_backend, tiny.ids(llm.generate("Hi", params))) == (backend, expected)
    with pytest.raises(ValueError, match=r"cannot quantize model .* not built"):
        tiny.load(folder, quantize="int8")
    with pytest.raises(ValueError, match=r"model_backend is cpu, but .* not built"):
        tiny.load(folder, model_backend="cpu")
