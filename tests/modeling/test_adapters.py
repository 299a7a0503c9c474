"""LoRA adapters, with PEFT as the oracle."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from engine import SamplingParams
from engine.options.engine import EngineOptions
from engine.runtime.config import EngineConfig
from tests import families, tiny
from tests.adapters import tuned
from tests.command import run

PROMPT = random.Random(0).choices(range(3, 259), k=20)
ALL = {"target_modules": "all-linear"}


@pytest.fixture
def base(tmp_path):
    return tiny.save(tiny.blurred(tiny.model()), tmp_path / "base", tiny.byte_tokenizer())


@pytest.fixture
def adapter(base, tmp_path):
    tuned(base, tmp_path / "adapter", **ALL)
    return tmp_path / "adapter"


TIED = {"tie_word_embeddings": True}
RANKS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*q_proj": 20, "v_proj": 1}}
ON_QUERIES = {"target_modules": ["q_proj"]}
CASES = {
    "all linear layers": ("llama", {}, ALL),
    "rsLoRA, by module": ("llama", {}, ALL | RANKS | {"use_rslora": True}),
    "biases": ("qwen2", {}, ON_QUERIES | {"bias": "all"}),
    "embedding and head": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "a tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "a tied head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "both, tied": (
        "llama",
        TIED,
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "a saved tied head": ("llama", TIED, ON_QUERIES | {"modules_to_save": ["lm_head", "norm"]}),
    "saved and tied": (
        "llama",
        TIED,
        ON_QUERIES | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "added tokens": (
        "llama",
        {},
        ON_QUERIES | {"vocab_size": 264, "modules_to_save": ["embed_tokens", "lm_head"]},
    ),
    "added tokens, tied": ("llama", TIED, ON_QUERIES | {"vocab_size": 264}),
    "transposed": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"]}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_gives_pefts_logprobs(tmp_path, case):
    family, changes, settings = CASES[case]
    base = tiny.save(tiny.blurred(tiny.model(family, **changes)), tmp_path / "base")
    model = tuned(base, adapter := tmp_path / "adapter", **settings)
    for llm in (tiny.load(adapter), tiny.load(base, adapter=adapter, model_backend="transformers")):
        assert families.distance(llm, model, PROMPT) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5", "phi3"])
def test_it_is_merged_before_a_weight_is_cut_up_and_beside_a_tower(tmp_path, name):
    network = families.model(name)
    model = tuned(tiny.save(network, tmp_path / "text"), tmp_path / "adapter", **ALL)
    if name in families.TOWERS:  # as if it had been trained on the whole model
        path = tmp_path / "adapter" / "adapter_model.safetensors"
        weights = {
            k.replace(".layers", ".language_model.layers"): x.clone()
            for k, x in load_file(path).items()
        }
        weights["base_model.model.model.visual.qkv.lora_A.weight"] = torch.zeros(1, 1)
        save_file(weights, path)
    llm = tiny.load(families.save(name, network, tmp_path / "whole"), adapter=tmp_path / "adapter")
    assert families.distance(llm, model, PROMPT) < 1e-4


def test_a_merged_weight_has_the_bits_that_peft_saves_unless_float32_is_asked_for(tmp_path):
    base = tiny.save(tiny.blurred(tiny.model()).bfloat16(), tmp_path / "base")
    model = tuned(base, adapter := tmp_path / "adapter", **ALL, modules_to_save=["lm_head"])
    merged = tiny.save(model.merge_and_unload(), tmp_path / "merged")
    params = SamplingParams(seed=1, max_tokens=5, logprobs=5)

    def logprobs(folder, **options):
        return tiny.load(folder, **options).generate([PROMPT], params)[0].outputs[0].logprobs

    assert logprobs(adapter) == logprobs(merged) != logprobs(base)
    for options in ({"quantize": "int8"}, {"dtype": "float16"}, {"model_backend": "transformers"}):
        assert logprobs(adapter, **options) == logprobs(merged, **options)
    assert logprobs(adapter, draft="self", draft_tokens=2) == logprobs(merged)
    wide = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    wide = type(model).from_pretrained(wide, adapter)
    assert families.distance(tiny.load(adapter, dtype="float32"), wide, PROMPT) < 1e-4


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
def test_a_float32_base_whose_values_would_fit_16_bits_is_not_rounded(tmp_path, backend):
    base = tiny.save(tiny.blurred(tiny.model()).bfloat16().float(), tmp_path / "base")
    model = tuned(base, adapter := tmp_path / "adapter", **ALL)
    assert families.distance(tiny.load(adapter, model_backend=backend), model, PROMPT) < 1e-4


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_added_tokens_need_their_rows_in_each_of_gemma_4s_embeddings(tmp_path, backend):
    base = tiny.save(families.model("gemma4", tie_word_embeddings=False), tmp_path / "base")
    saved = ["embed_tokens", "lm_head", "embed_tokens_per_layer"]
    model = tuned(base, tmp_path / "whole", 264, **ON_QUERIES, modules_to_save=saved)
    llm = tiny.load(tmp_path / "whole", model_backend=backend)
    assert families.distance(llm, model, [*PROMPT[:5], 262, 5]) < 1e-4
    tuned(base, tmp_path / "part", 264, **ON_QUERIES, modules_to_save=saved[:2])
    with pytest.raises(ValueError, match=r"no model\.embed_tokens_per_layer\.weight that fits"):
        tiny.load(tmp_path / "part", model_backend=backend)


def test_the_adapters_own_tokenizer_comes_first_and_else_the_bases(base, adapter):
    assert tiny.load(adapter).tokenizer.chat_template == tiny.CHAT_TEMPLATE
    own = tiny.byte_tokenizer()
    own.chat_template = "{{ messages[0].content }}"
    own.save_pretrained(adapter)
    assert tiny.load(base, adapter=adapter).tokenizer.chat_template == own.chat_template


def test_a_revision_covers_base_and_adapter_however_they_are_named(base, adapter, tmp_path):
    def revision(model, **options):
        return EngineConfig(EngineOptions(model=str(model), **options)).target.revision()

    first = revision(adapter)
    assert first == revision(base, adapter=str(adapter)) == revision(adapter, revision=first)
    tiny.edit_config(adapter, "adapter_config.json", lora_alpha=7)
    second = revision(adapter)
    tiny.edit_config(tmp_path / "base", rms_norm_eps=0.1)
    assert len({first, second, revision(adapter), revision(base)}) == 4


def test_a_job_continues_with_its_adapter_and_with_no_other(base, adapter, tmp_path, capfd):
    (rows := tmp_path / "rows.txt").write_text("One\nTwo\n")
    call = "--device", "cpu", "--max-tokens", 5, "--input", rows
    job = *call, "--output", (output := tmp_path / "out.jsonl")
    assert run(capfd, *job, "--model", adapter, "--limit", 1).status == 0
    tuned(base, tmp_path / "other", r=2, **ALL)
    for other in (base, tmp_path / "other"):
        refused = run(capfd, *job, "--model", other)
        assert refused.status == 2 and "at revision sha256:" in refused.err
    assert run(capfd, *job, "--model", base, "--adapter", adapter).status == 0
    whole, plain = (run(capfd, *call, "--model", each).out for each in (adapter, base))
    assert output.read_text() == whole != plain


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"is_ia3": True}, "peft_type IA3"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:::peft")
def test_any_other_kind_is_refused_by_name(base, tmp_path, settings, named):
    tuned(base, tmp_path / "adapter", **ON_QUERIES | settings)
    for call in (
        {"folder": tmp_path / "adapter"},
        {"folder": base, "adapter": tmp_path / "adapter"},
    ):
        with pytest.raises(ValueError, match=f"an adapter with {named}, and only plain LoRA"):
            tiny.load(**call)


def test_an_adapter_of_another_model_is_refused(adapter, tmp_path):
    for changes, cause in [
        ({"hidden_size": 48}, "do not fit the base model's"),
        ({"num_hidden_layers": 1}, r"changes model\.layers\.1\..*, which is not among the base"),
    ]:
        with pytest.raises(ValueError, match=cause):
            tiny.load(tiny.save(tiny.model(**changes), tmp_path / "other"), adapter=adapter)


def test_a_damaged_or_misplaced_adapter_is_refused_with_its_cause(base, adapter):
    def refused(cause, *model, **options):
        with pytest.raises(ValueError, match=cause):
            tiny.load(*model or [adapter], **options)

    refused("it is an adapter itself", adapter, adapter=adapter)
    refused("adapter .*: it has no adapter_config.json", base, adapter=base)
    settings = json.loads((adapter / "adapter_config.json").read_text())
    for changes, cause in [
        ({"lora_alpha": "8"}, "the alpha '8'"),
        ({"r": 16}, "the rank 16, and its weights have another"),
        ({"base_model_name_or_path": None}, "names no base model; give its base model as model"),
        ({"base_model_name_or_path": "/moved/away/base"}, "its base model /moved/away/base: "),
    ]:
        tiny.edit_config(adapter, "adapter_config.json", **settings | changes)
        refused(cause)
    tiny.edit_config(adapter, "adapter_config.json", **settings)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    refused("it has no adapter_model.safetensors")


def test_beside_whole_weights_an_adapter_is_applied_only_when_named(base, adapter):
    params = SamplingParams(seed=1, max_tokens=5, logprobs=1)
    expected = tiny.load(adapter).generate("Hi", params)[0].outputs
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="both whole weights and an adapter"):
        tiny.load(base)
    assert tiny.load(base, adapter=base).generate("Hi", params)[0].outputs == expected
