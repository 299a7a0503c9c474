"""Each family against Transformers, from checkpoints in its publisher's spelling."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from engine.modeling.architectures import graph_of
from tests import families, tiny
from tests.families import FULL, LINEAR, SLIDING

PROMPT = random.Random(0).choices(range(3, 200), k=45)
NO_PERIOD = {"rope_theta": 1e4, "llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 0}


@pytest.mark.parametrize("name", families.FAMILIES)
def test_a_family_has_transformers_logprobs_past_its_windows(tmp_path, name):
    network = families.model(name)
    folder = families.save(name, network, tmp_path)
    for asked, backend in [("auto", "cpu"), ("reference", "reference")]:
        llm = tiny.load(folder, model_backend=asked)
        assert llm.stats.model_backend == backend
        assert families.distance(llm, network, PROMPT) < 1e-4
    int8 = tiny.load(folder, quantize="int8", draft="ngram")
    assert 1e-3 < families.distance(int8, network, PROMPT[:3], 1) < 1


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 7}),
        ("mixtral", {"sliding_window": 7, "attention_bias": True, "layer_types": [FULL] * 2}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 7, "mlp_bias": True}),
        ("granite", {"attention_bias": True, "mlp_bias": True, "sliding_window": 7}),
        ("olmo2", {"attention_bias": True, "sliding_window": 7}),
        ("gemma3", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 4.0}),
        ("gemma4", {"attention_bias": True, "attention_k_eq_v": True}),
        ("qwen3_5", {"attention_bias": True, "layer_types": [FULL, LINEAR]}),
        ("qwen3_5", {"linear_num_key_heads": 2, "linear_conv_kernel_dim": 2}),
        ("lfm2", {"conv_bias": True, "full_attn_idxs": [0], "block_auto_adjust_ff_dim": False}),
        ("lfm2", {"block_ff_dim": 100, "block_ffn_dim_multiplier": 1.3, "conv_L_cache": 5}),
    ],
)
def test_a_setting_that_its_publisher_leaves_alone_is_computed_too(tmp_path, name, changes):
    network = families.model(name, **changes)
    llm = tiny.load(tiny.save(network, tmp_path), model_backend="cpu")
    assert families.distance(llm, network, PROMPT) < 1e-4


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", ["gemma4", "gpt_oss", "qwen3_5_moe"])
def test_every_build_computes_every_operation(tmp_path, name):
    network = families.model(name)
    for weight in network.state_dict().values():
        weight.copy_(weight.bfloat16())
    llm = tiny.load(families.save(name, network, tmp_path), dtype="bfloat16")
    assert families.distance(llm, network, PROMPT[:20]) < 1e-4


SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VIT = SIZES | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
QWEN_VIT = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
WHOLE = {
    "gemma3": ("gemma3", {"vision_config": VIT, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4", {}),
    "gemma4_unified": ("gemma4_moe", {}),
    "mistral3": ("ministral3", {"vision_config": VIT | {"model_type": "pixtral", "head_dim": 8}}),
    "qwen3_5_moe": ("qwen3_5_moe", {"vision_config": QWEN_VIT, "tie_word_embeddings": False}),
    "lfm2_vl": ("lfm2", {"vision_config": VIT, "projector_hidden_size": 8}),
}


@pytest.mark.parametrize("model_type", WHOLE)
def test_the_text_model_is_taken_from_what_transformers_saves_with_a_tower(tmp_path, model_type):
    name, settings = WHOLE[model_type]
    text = families.model(name, pad_token_id=0).config.to_dict()
    if model_type == "gemma4_unified":
        text["model_type"] = "gemma4_unified_text"
    config = AutoConfig.for_model(model_type, text_config=text, **settings)
    network = AutoModelForImageTextToText.from_config(config, **tiny.EAGER)
    llm = tiny.load(tiny.save(tiny.blurred(network.eval(), 0.1), tmp_path), model_backend="cpu")
    assert families.distance(llm, network, PROMPT) < 1e-4


def test_gemma_4_may_store_keys_and_values_for_layers_that_share_them(tmp_path):
    network = families.model("gemma4")
    tiny.save(network, tmp_path)
    weights = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()}
    for name in ("k_proj", "v_proj", "k_norm"):
        weights[f"model.layers.3.self_attn.{name}.weight"] = torch.zeros(3)
    save_file(weights, tmp_path / "model.safetensors")
    assert families.distance(tiny.load(tmp_path), network, PROMPT) < 1e-4


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_may_be_stored_as_stacks(tmp_path, name):
    network = families.model(name)
    network.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in load_file(tmp_path / "model.safetensors")
    assert families.distance(tiny.load(tmp_path), network, PROMPT) < 1e-4


def test_a_config_that_leaves_out_its_defaults_gives_the_published_model():
    text = {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34}
    graph = graph_of(AutoConfig.for_model("gemma3", text_config=text | {"sliding_window": 1024}))
    assert graph.parameters == 3_880_263_168  # Gemma 3 4B, less its tower
    windows = [layer.params.window for layer in graph.cache_spec.layers]
    assert windows == ([1024] * 5 + [None]) * 5 + [1024] * 4


def test_beside_a_tower_a_stored_head_is_used_though_the_outer_default_ties_it(tmp_path):
    network = families.model("ministral3", tie_word_embeddings=False)
    llm = tiny.load(families.save("ministral3", network, tmp_path))
    assert families.distance(llm, network, PROMPT) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"hidden_activation": "relu"}),
        ("gemma4", {"vocab_size_per_layer_input": 100}),
        ("qwen3_5", {"layer_types": [LINEAR, SLIDING]}),
        ("olmo3", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    ],
)
def test_a_setting_that_no_definition_computes_gets_no_graph(name, changes):
    model_type, settings = families.FAMILIES[name]
    config = AutoConfig.for_model(model_type, **{"num_hidden_layers": 2} | settings | changes)
    assert graph_of(config) is None


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gemma3", {"sliding_window": 0}, "its sliding_window is 0"),
        ("phi3", {"sliding_window": -5}, "its sliding_window is -5"),
        ("ministral3", {"rope_parameters": NO_PERIOD}, "original_max_position_embeddings is 0"),
        ("ministral3", {"rope_parameters": {"rope_theta": 1e4}}, "missing .*llama_4_scaling_beta"),
    ],
)
def test_a_setting_that_makes_no_sense_is_refused_by_name(tmp_path, name, changes, cause):
    tiny.save(families.model(name), tmp_path)
    tiny.edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=cause):
        tiny.load(tmp_path)
