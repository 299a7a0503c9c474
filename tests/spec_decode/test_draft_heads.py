"""Qwen3.5's mtp layer and Gemma 4's assistant: their logits, the text, and what is refused."""

import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from engine import SamplingParams
from engine.options.engine import EngineOptions
from engine.runtime.config import EngineConfig
from engine.runtime.engine import Engine
from tests import families, heads, tiny
from tests.modeling import gguf_models
from tests.spec_decode.clock import Machine

SHARED = random.Random(0).choices(range(3, tiny.VOCAB_SIZE), k=70)
PROMPTS = [[7], SHARED[:33], [*SHARED[:48], 5], SHARED]
# So few ids are allowed that even a random head is right at times.
PARAMS = SamplingParams(seed=1, max_tokens=20, logprobs=2, allowed_token_ids=[7, 8, 9])
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 7, "centroid_intermediate_top_k": 5}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return heads.Pair("qwen3_5", tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return heads.Pair("gemma4", tmp_path_factory.mktemp("gemma"))


@pytest.fixture(params=["qwen", "gemma"])
def pair(request):
    return request.getfixturevalue(request.param)


def numbers(results):
    return tiny.essence(results), [result.outputs[0].logprobs for result in results]


def has_head(llm):
    drafter = llm._engine.loop.drafter
    return bool(drafter and drafter.model)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_three_drafted_tokens_have_transformers_logits(pair, backend):
    drafts = heads.watch_drafts(llm := pair.load(model_backend=backend))
    llm.generate(PROMPTS[:2], replace(PARAMS, max_tokens=8))
    assert llm.stats.accepted_tokens > 0 and len(drafts[0][1]) == 3
    heads.assert_as_transformers(drafts, pair.target, pair.head)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_moe"])
def test_with_experts_and_with_clusters_of_tokens(tmp_path, family):
    pair = heads.Pair(family, tmp_path, CLUSTERS)
    drafts = heads.watch_drafts(llm := pair.load())
    llm.generate(PROMPTS[1:2], replace(PARAMS, max_tokens=6, allowed_token_ids=None))
    heads.assert_as_transformers(drafts, pair.target, pair.head)


def test_an_assistant_drafts_as_in_transformers_generate(gemma):
    pytest.importorskip("transformers", "5.27")  # 5.17 takes the prompt's first hidden state
    assistant, prompt, theirs = gemma.head.network, [5, 6, 7, 8], []
    assistant.generation_config.num_assistant_tokens = 3
    with assistant.register_forward_hook(lambda *call: theirs.append(call[2].logits[0, -1])):
        how = {"assistant_model": assistant, "max_new_tokens": 6, "do_sample": False}
        gemma.target.generate(torch.tensor([prompt]), **how)
    drafts = heads.watch_drafts(llm := gemma.load())
    llm.generate([prompt], SamplingParams(temperature=0, max_tokens=6))
    torch.testing.assert_close(drafts[0][2], torch.stack(theirs[:3]), rtol=0, atol=2e-4)


def test_a_gguf_file_has_its_head_too():
    name, options = "qwen3_5_moe", {"draft": "mtp", "draft_tokens": 3, "kv_cache_dtype": "float32"}
    llm = tiny.load(str(gguf_models.path(name)), model_backend="reference", **options)
    drafts = heads.watch_drafts(llm)
    llm.generate([[5, 6, 7]], replace(PARAMS, max_tokens=6))
    heads.assert_as_transformers(drafts, gguf_models.model(name), gguf_models.mtp(name))
    assert has_head(tiny.load(str(gguf_models.path(name)), "auto"))


def test_chunks_prefix_hits_preemption_and_skipped_steps_change_no_draft_and_no_text(pair):
    expected = numbers(pair.load(draft="none").generate(PROMPTS, PARAMS))
    llm = pair.load(kv_cache_tokens=144)
    loop, drafts = llm._engine.loop, heads.watch_drafts(llm)
    loop.size, most = loop.size._replace(tokens=21), loop.drafter.model.most
    loop.drafter.model.most = lambda x: 0 if 4 < x.sequence.generated < 11 else most(x)
    for _ in range(2):
        assert numbers(llm.generate(PROMPTS, PARAMS)) == expected
    assert llm.stats.reused_tokens > 0 < llm.stats.accepted_tokens < llm.stats.drafted_tokens
    heads.assert_as_transformers(drafts[::5], pair.target, pair.head)


def test_it_takes_turns_with_the_lookup(pair):
    params = replace(PARAMS, max_tokens=60, allowed_token_ids=[7, 8])
    expected = numbers(pair.load(draft="none").generate(PROMPTS[:2], params))
    llm = pair.load(draft_tokens="auto")
    Machine(llm, free=1000, share=0.01)
    drafts = heads.watch_drafts(llm)
    assert numbers(llm.generate(PROMPTS[:2], params)) == expected
    assert llm.stats.drafted_tokens > sum(len(tokens) for _, tokens, _ in drafts)
    late = [(text, tokens[:2], logits[:2]) for text, tokens, logits in drafts[-4:]]
    heads.assert_as_transformers(late, pair.target, pair.head)


def test_a_rounded_head_leaves_the_models_own_bits_alone(pair):
    expected = numbers(pair.load(draft="none").generate(PROMPTS[:2], PARAMS))
    drafts = heads.watch_drafts(llm := pair.load(draft_quantize="auto"))
    assert numbers(llm.generate(PROMPTS[:2], PARAMS)) == expected
    text, tokens, logits = drafts[0]
    with torch.no_grad():
        exact = pair.head.logits(pair.target, text, tokens)
    assert 1e-4 < (logits - exact).norm() / exact.norm() < 0.1


def test_a_lossy_text_is_the_same_alone_and_after_a_prefix_hit_or_a_preemption(pair):
    lossy = {"verify": "candidates", "candidate_window": 2}
    alone = pair.load(max_batch_size=1, prefix_cache=False, **lossy).generate(PROMPTS, PARAMS)
    llm = pair.load(kv_cache_tokens=144, **lossy)
    for _ in range(2):
        assert numbers(llm.generate(PROMPTS, PARAMS)) == numbers(alone)


def test_auto_takes_the_head_only_where_no_bit_can_change(qwen):
    assert has_head(tiny.load(qwen.folder, "auto"))
    for options in ({"draft": "none"}, {"verify": "candidates"}, {"model_backend": "reference"}):
        llm = tiny.load(qwen.folder, **{"draft": "auto"} | options)
        assert not has_head(llm) and not tiny.runner_of(llm).kv_cache.hidden_states.numel()


def test_auto_shares_the_lm_head_and_a_named_head_rounds_a_copy(qwen):
    def weight_bytes(draft):
        Engine(config := EngineConfig(EngineOptions(model=qwen.folder, draft=draft, device="cpu")))
        return config.target.backend.weight_bytes

    lm_head = 4 * qwen.target.lm_head.weight.numel()
    assert weight_bytes("auto") < weight_bytes("mtp") < weight_bytes("auto") + lm_head


def test_a_checkpoint_that_has_dropped_its_head(qwen, tmp_path):
    folder = families.save("qwen3_5", qwen.target, tmp_path)
    tiny.edit_config(tmp_path, mtp_num_hidden_layers=1)
    assert not has_head(tiny.load(folder, "auto"))
    with pytest.raises(
        ValueError, match=r"draft is mtp, but model .* has no weights for that head"
    ):
        tiny.load(folder, draft="mtp")


def test_a_damaged_head_fails_only_a_load_that_names_it(qwen, tmp_path):
    folder = str(shutil.copytree(qwen.folder, tmp_path / "model"))
    weights = qwen.head.weights() | {"mtp.fc.weight": torch.zeros(3, 3)}
    save_file(weights, Path(folder) / "mtp.safetensors")
    with pytest.warns(RuntimeWarning, match=r"without the model's mtp head.*no mtp\.fc\.weight"):
        assert not has_head(tiny.load(folder, "auto"))
    with pytest.raises(ValueError, match=r"cannot load the mtp head of .* no mtp\.fc\.weight"):
        tiny.load(folder, draft="mtp")


def test_auto_leaves_out_a_head_that_the_memory_has_no_room_for(qwen):
    options = EngineOptions(model=qwen.folder, device="cpu", kv_cache_tokens=1 << 16)
    config = EngineConfig(options, memory=12 << 20)
    with pytest.warns(RuntimeWarning, match="without the model's mtp head: too little memory"):
        assert Engine(config).loop.drafter.model is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"backbone_hidden_size": 48}, "a hidden size of 48, and not 32"),
        ({"text_changes": {"vocab_size": 50}}, "a vocabulary of 50, and not 259"),
        ({"text_changes": {"sliding_window": 5}}, "a sliding window of 5, and not 9"),
        ({"text_changes": {"head_dim": 4}}, "sliding_attention has 2 key heads of size 4"),
        (CLUSTERS | {"num_centroids": 8}, "it takes 5 of 8 clusters of 259 tokens"),
    ],
)
def test_an_assistant_of_another_model_is_refused_before_its_weights(
    gemma, tmp_path, changes, cause
):
    heads.Assistant(gemma.target, **changes).network.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"draft .* cannot draft for model .*{cause}"):
        gemma.load(draft=str(tmp_path))


def test_a_head_in_the_wrong_place_is_refused(qwen, gemma):
    assistant = gemma.options["draft"]
    for folder, options, cause in [
        (qwen.folder, {"draft": assistant}, "an assistant for Gemma 4, and not for qwen3_5"),
        (gemma.folder, {"draft": "mtp"}, r"draft is mtp, but only Qwen3\.5 has that head"),
        (assistant, {}, "is an assistant; give it as draft"),
    ]:
        with pytest.raises(ValueError, match=cause):
            tiny.load(folder, **options)


def test_the_transformers_backend_refuses_a_head(tmp_path):
    network = families.model("gemma4_moe")
    assistant = heads.Assistant(network).save(tmp_path / "assistant")
    folder = tiny.save(network, tmp_path / "model")
    with pytest.raises(ValueError, match="head does not run on model_backend transformers"):
        tiny.load(folder, draft=assistant, model_backend="transformers")
