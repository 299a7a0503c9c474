"""What cannot run correctly is refused at load, with the reason."""

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama import modeling_llama

from engine import LLM, SamplingParams
from engine.modeling.backends.cpu.kv_cache import CpuKVCache
from engine.modeling.cache_spec import (
    CacheSize,
    KVShape,
)
from tests import families, tiny
from tests.tiny import edit_config


def test_the_fall_back_refuses_attention_sinks(tmp_path):
    AutoConfig.for_model("gpt_oss").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="needs s_aux"):
        tiny.load(tmp_path, model_backend="transformers")


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("t5", "not a decoder-only"),
        ("bert", "not causal"),
        ("bloom", "replaceable attention function 0 times"),
        ("qwen3_next", "linear_attention"),
        ("llama4_text", "chunked_attention"),
    ],
)
def test_an_unsupported_architecture_is_refused_before_weights_are_sought(
    tmp_path, model_type, reason
):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"unsupported architecture {model_type} .*{reason}"):
        tiny.load(tmp_path)


def test_a_model_that_ignores_position_ids_is_caught_by_the_probe(folder, monkeypatch):
    edit_config(folder, hidden_act="relu")  # so that Transformers runs it
    rotary = modeling_llama.LlamaRotaryEmbedding.forward
    monkeypatch.setattr(
        modeling_llama.LlamaRotaryEmbedding,
        "forward",
        lambda self, x, position_ids: rotary(self, x, torch.arange(x.shape[1])[None]),
    )
    with pytest.raises(ValueError, match="logits differ from its own"):
        tiny.load(folder)


def test_a_window_that_attention_is_not_told_of_limits_the_context(tmp_path):
    folder = tiny.save(tiny.model("phimoe", sliding_window=64, num_local_experts=2), tmp_path)
    assert tiny.load(folder, max_model_len=64).max_model_len == 64
    with pytest.raises(ValueError, match="set max_model_len to 64 or less"):
        tiny.load(folder)


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
def test_past_that_cap_every_text_takes_long_ropes_long_factors(tmp_path, backend):
    network = families.model("phi4_mini", original_max_position_embeddings=32)
    llm = tiny.load(tiny.save(network, tmp_path), max_model_len=64, model_backend=backend)
    assert families.distance(llm, network, [*range(3, 43)]) < 1e-4
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    short, long = (llm.generate([[*range(3, end)]], params)[0] for end in (9, 43))
    logprobs = [each.prompt_logprobs[5][8].logprob for each in (short, long)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-5)


def test_a_generation_config_that_transformers_would_refuse_loads(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": 9, "num_return_sequences": 3}')
    result = tiny.load(folder).generate("Hi", SamplingParams(allowed_token_ids=[9]))
    assert tiny.ids(result) == [[9]]


def test_weights_that_the_config_names_are_not_swapped_for_the_usual_ones(folder):
    edit_config(folder, transformers_weights="other.safetensors")
    with pytest.raises(ValueError, match=r"names other\.safetensors as weights"):
        tiny.load(folder)


def test_key_heads_that_cannot_be_shared_evenly_are_named(tmp_path):
    model = tiny.model(num_attention_heads=4, num_key_value_heads=3)
    with pytest.raises(ValueError, match="do not share its 3 key heads evenly"):
        tiny.load(tiny.save(model, tmp_path))


def test_a_cache_that_the_system_refuses_names_its_option():
    with pytest.raises(ValueError, match=r"refused a cache .* lower kv_cache_tokens"):
        CpuKVCache(tiny.cache_spec(KVShape(1, 64, 64)), CacheSize(2**48), torch.float32)


def test_a_rotary_scheme_that_changes_with_length_is_capped(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny.model("phi3", original_max_position_embeddings=64, rope_parameters=rope)
    assert tiny.load(tiny.save(model, tmp_path)).max_model_len == 64


def test_remote_code_never_runs(folder):
    (folder / "mine.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, model_type="mine", auto_map={"AutoConfig": "mine.Config"})
    with pytest.raises(ValueError, match="remote code never runs"):
        tiny.load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json"),
        (lambda f: (f / "generation_config.json").write_text("{"), "generation_config.json"),
        (lambda f: (f / "generation_config.json").write_text('{"eos_token_id": "a"}'), "token ids"),
        (lambda f: (f / "tokenizer.json").write_text("{"), "tokenizer does not load"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "safetensors alone"),
        (lambda f: (f / "model.safetensors").write_text("cut off"), "cannot load model"),
        (lambda f: edit_config(f, num_hidden_layers=3), "no model.layers.2"),
        (lambda f: edit_config(f, intermediate_size=48), "no model.layers.0.mlp"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "gptq"}), "quantized"),
    ],
)
def test_a_damaged_folder_is_refused(folder, damage, reason):
    damage(folder)
    with pytest.raises(ValueError, match=reason):
        tiny.load(folder)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kv_cache_tokens": 10**13}, "too little memory for kv_cache_tokens"),
        ({"max_model_len": 1025}, "takes 1024"),
        ({"draft": "/no/such/folder"}, "draft /no/such/folder: it is neither a folder"),
        (
            {"device": "cpu", "model_backend": "cuda"},
            "model_backend is cuda, but the device is cpu",
        ),
        ({"model_backend": "cuda", "draft": "self"}, "cuda, but draft self needs the CPU"),
        ({"device": "cuda:99"}, "device is cuda:99"),
        ({"device": "cpu", "sampler": "cuda"}, "cuda sampler cannot read logits on cpu"),
    ],
)
def test_a_bad_option_is_refused_before_weights_are_sought(folder, options, reason):
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=reason):
        LLM(folder, **options)


def test_weights_larger_than_memory_are_refused_before_they_are_sought(folder):
    edit_config(folder, intermediate_size=10**12)
    with pytest.raises(ValueError, match="too little memory: the weights need"):
        tiny.load(folder)


def test_sharded_weights_load(plain, tmp_path):
    tiny.model().save_pretrained(tmp_path, max_shard_size="40KB")
    params = SamplingParams(seed=1, max_tokens=5)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert tiny.ids(tiny.load(tmp_path).generate([5], params)) == tiny.ids(
        plain.generate([5], params)
    )


def test_ids_that_the_tokenizer_lacks_are_never_drawn(tmp_path):
    model = tiny.constant([0.0] * tiny.VOCAB_SIZE + [100.0, torch.nan])
    llm = tiny.load(tiny.save(model, tmp_path, tiny.byte_tokenizer()))
    result = llm.generate("Hi", SamplingParams(max_tokens=9, ignore_eos=True, logprobs=1))[0]
    assert result.error is None
    assert max(result.outputs[0].token_ids) < tiny.VOCAB_SIZE
