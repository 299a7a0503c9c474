"""Which path runs a model, and that each reads its checkpoint as Transformers does."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama
from transformers.pytorch_utils import Conv1D

from engine import SamplingParams
from engine.modeling.checkpoint import Checkpoint
from engine.modeling.forward_batch import SequenceChunk
from engine.system import native
from tests import tiny

CPU = torch.device("cpu")
IDS = [(place * 37 + 5) % tiny.VOCAB_SIZE for place in range(40)]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def checkpoint(folder, dtype="auto", quantize=False):
    return Checkpoint("model", str(folder), None, dtype, CPU, None, quantize)


def logits_of(loaded):
    runner = loaded.runner(loaded.load(), 3)
    first = runner.forward([SequenceChunk(IDS[:23], 0, [2, 0, 1], drawn=23)])
    return torch.cat([first, runner.forward([SequenceChunk(IDS[23:], 23, [2, 0, 1], drawn=17)])])


@torch.no_grad()
def distance(loaded, folder):
    """From Transformers' float32 logits, as a share of their size."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(torch.tensor([IDS])).logits[0]
    return (logits_of(loaded) - expected).norm() / expected.norm()


def saved(folder, family="llama", stored=torch.float32, **changes):
    """Blurred, since biases start at 0 and gains at 1."""
    return tiny.save(tiny.blurred(tiny.model(family, **changes), 0.1).to(stored), folder)


@pytest.mark.parametrize(
    ("backend", "family", "changes"),
    [
        ("lean", "llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
        ("lean", "llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.1}),
        ("lean", "llama", {"stored": torch.bfloat16, **rope("linear", factor=3.0)}),
        ("lean", "llama", rope("llama3", original_max_position_embeddings=32, **LLAMA3)),
        ("lean", "qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=256)),
        (
            "lean",
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
        ),
        (
            "lean",
            "qwen3",
            {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
        ),
        ("lean", "qwen3", {"stored": torch.float16, "attention_bias": True}),
        ("lean", "mistral", {"sliding_window": 9, "num_key_value_heads": 1}),
        ("lean", "gpt2", {"n_inner": 50, "scale_attn_weights": False}),
        ("lean", "gpt2", {"stored": torch.bfloat16, "reorder_and_upcast_attn": True}),
        ("general", "gpt2", {"activation_function": "gelu"}),
        ("general", "llama", {"stored": torch.bfloat16, "hidden_act": "gelu"}),
        ("general", "llama", rope("dynamic", factor=2.0)),
        ("general", "gemma", {"stored": torch.float16}),
    ],
)
def test_a_config_takes_the_path_that_computes_it(tmp_path, backend, family, changes):
    loaded = checkpoint(saved(tmp_path, family, **changes))
    assert loaded.backend == backend
    assert distance(loaded, tmp_path) < 2e-5


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_every_build_gives_transformers_logits(tmp_path, family):
    assert distance(checkpoint(saved(tmp_path, family, torch.bfloat16)), tmp_path) < 2e-5


@pytest.mark.parametrize("changes", [{}, {"hidden_act": "gelu"}], ids=["lean", "general"])
def test_weights_are_held_as_stored_or_in_int8(tmp_path, changes):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 64}
    model = tiny.model(initializer_range=0.05, **sizes | changes).bfloat16()
    tiny.save(model, tmp_path)
    for quantize, size, least, most in [(False, 2, 0, 2e-5), (True, 1, 1e-3, 0.06)]:
        loaded = checkpoint(tmp_path, quantize=quantize)
        assert least <= distance(loaded, tmp_path) < most
        assert loaded.weight_bytes / model.num_parameters() == pytest.approx(size, abs=0.25)


@pytest.mark.parametrize("family", ["gpt2", "opt", "phi3"])
def test_the_general_path_leaves_no_linear_layer_to_torch(tmp_path, family):
    changes = {"activation_function": "relu", "ffn_dim": 64, "word_embed_proj_dim": 32}
    model = checkpoint(saved(tmp_path, family, **changes)).load().model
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
def test_a_lean_model_reads_odd_checkpoints_as_transformers_does(tmp_path, edit):
    saved(tmp_path, tie_word_embeddings=True)
    path = tmp_path / "model.safetensors"
    save_file({name: each.clone() for name, each in edit(load_file(path)).items()}, path)
    assert distance(checkpoint(tmp_path), tmp_path) < 2e-5


def test_16_bit_arithmetic_runs_on_torch_and_cannot_be_quantized(target):
    assert checkpoint(target).can_quantize
    assert not checkpoint(target, "bfloat16").can_quantize
    assert tiny.load(target, dtype="bfloat16").stats.model_backend == "torch"
    with pytest.raises(ValueError, match=r"cannot quantize model .* dtype is bfloat16"):
        checkpoint(target, "bfloat16", quantize=True)


def test_with_no_library_a_model_runs_on_torch_and_warns(target, plain, monkeypatch):
    params = SamplingParams(seed=1, max_tokens=8)
    expected = tiny.ids(plain.generate("Hi", params))
    monkeypatch.setattr(native.importlib.metadata, "distributions", lambda name: [])
    native.cpu_library.cache_clear()
    with pytest.warns(RuntimeWarning, match="torch's slower kernels: .* not built"):
        llm = tiny.load(target, sampler="reference")
    assert (llm.stats.model_backend, plain.stats.model_backend) == ("torch", "lean")
    assert tiny.ids(llm.generate("Hi", params)) == expected
    with pytest.raises(ValueError, match=r"cannot quantize model .* not built"):
        checkpoint(target, quantize=True)
