"""A checkpoint loads as its author meant, or the cause is named."""

import base64
import json
import shutil

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from engine import LLM, SamplingParams
from tests import tiny
from tests.tiny import edit_config

SEEDED = SamplingParams(seed=1, max_tokens=12, ignore_eos=True)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"
BOTH_LOADERS = pytest.mark.parametrize("activation", ["silu", "relu"], ids=["cpu", "transformers"])


def distance(folder, length, **options):
    """Of our logprobs from Transformers'."""
    token_ids = [place * 7 % 250 for place in range(length)]
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    positions = tiny.load(folder, **options).generate([token_ids], params)[0].prompt_logprobs[1:]
    ours = torch.tensor([entry.logprob for position in positions for entry in position.values()])
    network = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    logits = network(torch.tensor([token_ids]), use_cache=False).logits[0, :-1]
    return (logits.log_softmax(1)[range(length - 1), token_ids[1:]] - ours).abs().max()


def add_weights(folder, more):
    path = folder / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(path).items()} | more, path)


@BOTH_LOADERS
def test_weights_that_the_config_has_no_place_for_are_named(folder, activation):
    edit_config(folder, hidden_act=activation)
    add_weights(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    tiny.load(folder)  # such a table gets no warning
    add_weights(folder, {"model.layers.0.self_attn.q_proj.bias": torch.ones(32)})
    edit_config(folder, num_hidden_layers=1)
    with pytest.warns(RuntimeWarning, match=r"q_proj\.bias, model\.layers\.1\..* 6 more") as said:
        tiny.load(folder, draft="self")
    assert len(said) == 1


@BOTH_LOADERS
def test_a_tied_head_that_is_stored_apart_is_named(folder, activation):
    edit_config(folder, hidden_act=activation, tie_word_embeddings=True)
    with pytest.warns(RuntimeWarning, match="sets tie_word_embeddings"):
        assert distance(folder, 20) < 1e-4


def test_an_end_token_that_the_model_cannot_write_is_named(folder):
    edit_config(folder, eos_token_id=900)
    with pytest.warns(RuntimeWarning, match="cannot write the end token 900"):
        tiny.load(folder)


@pytest.mark.parametrize(
    ("scaling", "default"),
    [
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),
        ({"type": "linear", "factor": 4.0}, 32),
    ],
)
def test_a_rotary_scaling_stretches_the_context(tmp_path, scaling, default):
    tiny.save(tiny.model("qwen2", max_position_embeddings=32), tmp_path)
    edit_config(tmp_path, rope_scaling=scaling, rope_parameters=None)
    assert distance(tmp_path, 128, max_model_len=128) < 1e-4
    assert tiny.load(tmp_path).max_model_len == default
    with pytest.raises(ValueError, match="takes 128"):
        tiny.load(tmp_path, max_model_len=129)


@BOTH_LOADERS
def test_a_stray_sliding_window_is_ignored_as_in_transformers(folder, activation):
    edit_config(folder, hidden_act=activation, sliding_window=8)
    assert distance(folder, 40) < 1e-4


def test_llama_4_is_refused_where_its_attention_would_follow_the_batch(tmp_path):
    sizes = {"intermediate_size_mlp": 64, "num_local_experts": 2, "no_rope_layers": [1, 0]}
    network = tiny.model("llama4_text", layer_types=["full_attention"] * 2, floor_scale=32, **sizes)
    tiny.save(network, tmp_path)
    with pytest.raises(ValueError, match="attn_temperature_tuning"):
        tiny.load(tmp_path)
    edit_config(tmp_path, attn_temperature_tuning=False)
    assert distance(tmp_path, 80) < 1e-3


def test_a_draft_may_lack_or_have_added_tokens(target, tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<a>", "<b>"])
    larger = tiny.save(tiny.model(vocab_size=len(tokenizer)), tmp_path, tokenizer)
    for model, draft, bias in [(larger, target, {260: 6}), (target, larger, None)]:
        params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logit_bias=bias)
        llm = tiny.load(model, draft=draft, draft_tokens=3)
        expected = tiny.load(model).generate("x<a>", params)
        assert tiny.essence(llm.generate("x<a>", params)) == tiny.essence(expected)
        assert llm.stats.drafted_tokens > 0


def test_the_option_tokenizer_names_one_for_a_checkpoint_that_has_none(target, plain, tmp_path):
    bare = tiny.save(tiny.model(), tmp_path / "bare")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "alone")
    asked = [{"role": "user", "content": "Hi"}]
    for name in (target, tmp_path / "alone"):
        assert tiny.load(bare, tokenizer=name).chat(asked, SEEDED) == plain.chat(asked, SEEDED)
    with pytest.raises(ValueError, match=r"tokenizer .*bare: it has no tokenizer"):
        tiny.load(target, tokenizer=bare)


def test_tokenizer_model_alone_loads(tmp_path):
    tiny.save(tiny.model(vocab_size=300, bos_token_id=1, eos_token_id=2), tmp_path)
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the quick brown fox jumps over the lazy dog"] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            minloglevel=2,
        )
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(
        "the fox"
    )
    (result,) = tiny.load(tmp_path).generate("the fox", SEEDED)
    # Releases of Transformers differ on a space before the first word.
    assert result.prompt_token_ids[1 - len(expected) :] == expected[1:] != []


def test_tekken_json_alone_loads_with_its_bos(tmp_path):
    pieces = [bytes([byte]) for byte in range(256)] + [b"Hi"]
    tekken = {
        "config": {
            "pattern": r"\S+|\s+",
            "default_vocab_size": 260,
            "default_num_special_tokens": 3,
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(each).decode()}
            for rank, each in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": name, "is_control": True}
            for rank, name in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    tiny.save(tiny.model("mistral", vocab_size=260, bos_token_id=1, eos_token_id=2), tmp_path)
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    assert tiny.load(tmp_path).generate("Hi !", SEEDED)[0].prompt_token_ids == [1, 259, 35, 36]


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer_is_named(folder, name):
    (folder / name).write_text(POINTER)
    with pytest.raises(ValueError, match=f"its {name} is a Git LFS pointer.*git lfs pull"):
        tiny.load(folder)


@pytest.mark.parametrize(
    ("name", "what"), [("a.gguf", "GGUF file"), ("a.safetensors", "give the folder")]
)
def test_a_file_as_the_model_is_named_and_the_hub_is_not_asked(folder, monkeypatch, name, what):
    monkeypatch.chdir(folder.parent)
    monkeypatch.delattr("engine.modeling.hub.snapshot_download")
    monkeypatch.delattr("engine.modeling.hub.hf_hub_download")
    shutil.copy(folder / "model.safetensors", folder / name)
    with pytest.raises(ValueError, match=what):
        tiny.load(f"model/{name}")


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int8"},
        {"draft": "self"},
        {"draft": "self", "draft_quantize": "int8"},
        {"model_backend": "cpu"},
    ],
    ids=str,
)
def test_device_auto_takes_the_cpu_for_what_no_gpu_runs(target, monkeypatch, options):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.warns(RuntimeWarning, match="running on the CPU, since"):
        assert LLM(target, **options).stats.model_backend == "cpu"


def test_a_pointer_that_nothing_reads_does_no_harm(folder, plain):
    (folder / "tokenizer.model").write_text(POINTER)
    assert tiny.load(folder).generate("Hi", SEEDED) == plain.generate("Hi", SEEDED)
