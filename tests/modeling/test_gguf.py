"""GGUF files from llama.cpp's converter, against the models that they were made of."""

import random
import shutil

import gguf
import numpy as np
import pytest
import torch

from engine import SamplingParams
from engine.modeling.architectures import graph_of
from engine.modeling.backends.base import LoadConfig
from engine.modeling.checkpoint import Checkpoint
from engine.modeling.gguf.families import config_of
from engine.modeling.gguf.files import model_files
from engine.modeling.gguf.header import Header, read_header
from engine.modeling.gguf.model import GgufModel
from engine.modeling.gguf.settings import Settings
from engine.modeling.gguf.tensor import TYPES, StoredTensor
from engine.modeling.weights.loader import open_weights
from engine.modeling.weights.views import select_rows
from engine.modeling.weights.weight import FLOATS, Weight
from tests import families, tiny
from tests.adapters import tuned
from tests.modeling import gguf_models
from tests.modeling.gguf_models import CASES, edited, path

PROMPT = random.Random(0).choices(range(3, 40), k=45)
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


def unrounded(model, **options):
    """With no rounding of activations or of the KV cache, which would hide a small mistake."""
    return tiny.load(
        str(model), model_backend="reference", dtype="float32", kv_cache_dtype="float32", **options
    )


def checkpoint(model, **options):
    return Checkpoint("model", str(model), LoadConfig(torch.device("cpu")), **options)


def weights_of(file):
    model = GgufModel(model_files(str(file), None).paths)
    graph = graph_of(model.config)
    return open_weights(model.fetch_weights(), graph, torch.float32)[0], graph


@pytest.mark.parametrize("name", CASES)
def test_a_family_has_transformers_logprobs(name):
    assert families.distance(unrounded(path(name)), gguf_models.model(name), PROMPT) < 1e-4


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"llama3", "mistral"}))
def test_each_matrix_keeps_blocks_that_have_its_values(name):
    weights, _ = weights_of(path(name))
    plain = {key for key, x in weights.items() if len(x.shape) == 2 and not x.quantized}
    stored_so = ("gate.weight", "router.weight", "router.proj.weight", "wpe.weight")
    # That one's heads are narrower than a block, so its columns cannot move as blocks.
    widened = {"model.layers.0.linear_attn.out_proj.weight"} if name == "qwen3_5_moe" else set()
    assert {key for key in plain if not key.endswith(stored_so)} == widened
    for weight in (each for each in weights.values() if each.quantized):
        kind, rows, order = weight.quantized
        whole = weight.read()
        for part in (slice(0, 3), slice(3, 10_000))[: len(whole)]:
            stored = gguf.dequantize(rows(part).numpy(), gguf.GGMLQuantizationType[kind])
            groups = whole[part].unflatten(1, (-1, 32))
            assert np.array_equal(stored, groups[:, [*order] or slice(None)].flatten(1))
            assert torch.equal(weight.rows(part), whole[part])


@pytest.mark.parametrize("number", TYPES, ids=lambda number: TYPES[number].name)
def test_a_type_has_the_values_that_the_gguf_package_gives(tmp_path, number):
    kind, theirs = TYPES[number], gguf.GGMLQuantizationType(number)
    assert kind == (theirs.name, *gguf.GGML_QUANT_SIZES[theirs])
    # Below 64, no byte makes a scale infinite.
    blocks = np.random.default_rng(0).integers(64, size=(5, 2 * kind.block_bytes), dtype=np.uint8)
    (file := tmp_path / "blocks").write_bytes(b"pad" + blocks.tobytes())
    weight = StoredTensor(file, 3, kind, (5, 2 * kind.block_size)).as_weight()
    assert weight.encoding == FLOATS.get(kind.name, torch.float32)
    assert np.array_equal(weight.rows(slice(2, 9)).float(), gguf.dequantize(blocks[2:], theirs))


def test_reordered_rows_are_read_in_runs_and_no_others():
    reads = []
    weight = Weight((9,), torch.int64, lambda part: reads.append(part) or torch.arange(9)[part])
    order = torch.tensor([0, 8, 3, 2, 7, 5])
    assert select_rows(weight, order).rows(slice(1, 5)).tolist() == [8, 3, 2, 7]
    assert reads == [slice(2, 4), slice(7, 9)]


def test_a_file_with_no_head_has_its_embedding_for_one(monkeypatch):
    monkeypatch.delattr(Weight, "chunks")  # nothing is compared
    weights, graph = weights_of(path("llama"))
    assert weights[graph.tied[0]] is weights[graph.tied[1]]


def test_the_tokenizer_template_end_tokens_and_sampling_defaults_come_from_the_file():
    model, original = checkpoint(path("llama")), gguf_models.tokenizer()
    assert model.tokenizer.encode("Hi é<turn>") == original.encode("Hi é<turn>")
    assert model.tokenizer.chat_template == tiny.CHAT_TEMPLATE
    assert (model.bos_token_id, model.end_token_ids) == (tiny.BOS, (tiny.END,))
    assert model.sampling_defaults == {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    assert model.read_tokenizer(add_bos_token=False).encode("H") == original.encode("H")[1:]
    assert model.is_gguf
    assert model.tokenizer_revision() is None


def test_another_tokenizer_stands_in_for_one_that_does_not_load(tmp_path):
    file = edited("llama", tmp_path, {"tokenizer.ggml.pre": "unheard-of"})
    with pytest.raises(ValueError, match=r"unheard-of.*set the option tokenizer"):
        checkpoint(file)
    tiny.sentencepiece_tokenizer().save_pretrained(tmp_path / "other")
    model = checkpoint(file, tokenizer=str(tmp_path / "other"))
    assert model.tokenizer.tokenize("a b") == ["▁a", "▁b"]
    assert model.tokenizer_revision().startswith("sha256:")


def test_a_file_with_no_tokenizer_takes_only_token_ids():
    of_text, of_ids = tiny.load(str(path("qwen3"))).generate(["Hi", PROMPT], GREEDY)
    assert "no tokenizer" in of_text.error
    assert len(of_ids.outputs[0].token_ids) == 6


def test_a_file_runs_on_the_kernels_and_drafts_for_its_safetensors(tmp_path):
    folder = tiny.save(gguf_models.model("llama"), tmp_path, gguf_models.tokenizer())
    llm = tiny.load(folder, draft=str(path("llama")), draft_tokens=2)
    assert llm.stats.model_backend == "cpu"
    expected = tiny.ids(tiny.load(folder).generate("Hi", GREEDY))
    assert tiny.ids(llm.generate("Hi", GREEDY)) == expected
    assert llm.stats.accepted_tokens > 0
    assert not checkpoint(folder).is_gguf


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "modules_to_save": ["norm"]}),
        ("gpt2", {"target_modules": ["c_proj"], "fan_in_fan_out": True}),
        ("qwen3_5", {"target_modules": ["q_proj", "in_proj_z", "out_proj"]}),
    ],
)
def test_an_adapter_merges_into_a_file(tmp_path, name, settings):
    base = tiny.save(gguf_models.model(name), tmp_path / "base")
    network = tuned(base, adapter := tmp_path / "adapter", **settings)
    assert families.distance(unrounded(path(name), adapter=str(adapter)), network, PROMPT) < 1e-4
    tiny.edit_config(adapter, "adapter_config.json", base_model_name_or_path=str(path(name)))
    assert checkpoint(adapter).revision().startswith(checkpoint(path(name)).revision() + "+")


def test_any_part_names_a_split_model_and_each_counts_in_its_revision(tmp_path):
    parts = [shutil.copy(x, tmp_path) for x in sorted(gguf_models.FOLDER.glob("llama_split*"))]
    models = [checkpoint(each) for each in (*parts, tmp_path, f"{tmp_path}:SPLIT")]
    ((name, revision),) = {(each.name, each.revision()) for each in models}
    assert name == path("llama_split").name
    with open(parts[2], "r+b") as file:
        file.seek(-1, 2)
        file.write(b"x")
    assert checkpoint(parts[0]).revision() != revision


def test_a_folder_of_several_models_lists_them_and_safetensors_there_win(tmp_path):
    for name in ("a-Q8_0.gguf", "a-Q4_0.gguf", "mmproj-a-Q8_0.gguf"):
        shutil.copy(path("qwen3"), tmp_path / name)
    with pytest.raises(ValueError, match=r":TAG from a-Q4_0.gguf, a-Q8_0.gguf$"):
        checkpoint(tmp_path)
    assert checkpoint(f"{tmp_path}:q8_0").name == "a-Q8_0.gguf"
    assert not checkpoint(tiny.save(tiny.model(), tmp_path)).is_gguf


def test_a_file_is_known_by_its_content_too(tmp_path):
    assert checkpoint(shutil.copy(path("qwen3"), tmp_path / "sha256-0123")).is_gguf


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("gpt_oss", "gpt-oss.rope.scaling.yarn_truncate"),
        ("smollm3", "smollm3.attention.rope_pattern"),
        ("gemma3", "gemma3.rope.freq_base_swa"),
        ("olmo3", "olmo2.rope.freq_base_swa"),
        ("llama", "llama.attention.key_length"),
    ],
)
def test_a_key_that_older_files_lack_has_its_published_value(tmp_path, name, left_out):
    older = checkpoint(edited(name, tmp_path, {left_out: None}))
    assert older._config.to_dict() == checkpoint(path(name))._config.to_dict()


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gemma_27b_scales_scores_by_its_width_over_its_heads(name, layers):
    metadata, tensors = read_header(path(name))
    metadata |= {f"{name}.attention.key_length": 16}
    for count, scalar in ((layers, 8), (layers + 1, 16)):
        file = Settings(Header(metadata | {f"{name}.block_count": count}, tensors), name)
        assert config_of(file).query_pre_attn_scalar == scalar


def test_long_rope_takes_its_long_factors_for_a_long_context():
    assert checkpoint(path("phi4_mini")).context == 1024
    rope = checkpoint(path("phi4_mini"), limit=2000)._config.rope_parameters
    assert rope["short_factor"] == families.LONG_ROPE["long_factor"]


def test_what_cannot_take_a_file_says_so(folder):
    file = str(path("llama"))
    with pytest.raises(ValueError, match="model_backend transformers loads only safetensors"):
        tiny.load(file, model_backend="transformers")
    with pytest.raises(ValueError, match="GGUF file, which can only be a model or a draft"):
        checkpoint(folder, adapter=file)
    with pytest.raises(ValueError, match="no such file"):
        checkpoint(folder / "absent.gguf")
