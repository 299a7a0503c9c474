import pytest
import torch
from transformers import AutoModelForCausalLM

from engine import LLM, SamplingParams
from engine.errors import one_line
from engine.modeling.backends.base import LoadConfig
from engine.modeling.backends.transformers import backend as transformers_backend
from tests import tiny

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 8},
    "gemma2": {
        "sliding_window": 8,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 5.0,
        "query_pre_attn_scalar": 3,
        "tie_word_embeddings": False,
    },
    "gpt_neox": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.3, "pad_token_id": 2},
    "phi3": {},
    "mixtral": {"num_local_experts": 4},
}


def assert_matches(llm, model, prompts, count):
    params = SamplingParams(
        temperature=0, max_tokens=count, ignore_eos=True, logprobs=3, prompt_logprobs=3
    )
    model.generation_config.eos_token_id = None
    for result in llm.generate(prompts, params):
        prompt, output = torch.tensor([result.prompt_token_ids]), result.outputs[0]
        mask = torch.ones_like(prompt)
        whole = model.generate(prompt, attention_mask=mask, do_sample=False, max_new_tokens=count)
        assert result.prompt_token_ids + output.token_ids == whole[0].tolist()

        with torch.no_grad():
            expected = model(whole).logits[0, :-1].log_softmax(-1)
        positions = result.prompt_logprobs[1:] + output.logprobs
        for token, ours, theirs in zip(whole[0, 1:].tolist(), positions, expected, strict=True):
            assert next(iter(ours)) == token
            values = [entry.logprob for entry in ours.values()]
            assert values == pytest.approx(theirs[list(ours)].tolist(), abs=1e-3)
            assert sorted(values)[::-1][:3] == pytest.approx(theirs.topk(3)[0].tolist(), abs=1e-3)


def test_gpt2_gives_transformers_greedy_tokens_and_logprobs(gpt2):
    model = AutoModelForCausalLM.from_pretrained(tiny.GPT2)
    assert_matches(gpt2, model, ["Once upon a time", "The three primary colours are"], 20)


@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("reference", marks=pytest.mark.exhaustive)]
)
def test_smollm2_gives_transformers_greedy_tokens_and_logprobs(backend):
    try:
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{SMOLLM2} cannot be fetched: {one_line(error)}")
    llm = tiny.load(SMOLLM2, model_backend=backend, max_model_len=64, max_batch_size=2)
    asked = [{"role": "user", "content": "Name three fruits."}]
    chat = llm.chat(asked, SamplingParams(max_tokens=0))[0].prompt_token_ids
    assert chat == llm.tokenizer.apply_chat_template(asked, add_generation_prompt=True).input_ids
    assert_matches(llm, model, [chat, "The three primary colours are"], 6)


@pytest.mark.parametrize(
    ("family", "backend"),
    [*((each, "auto") for each in FAMILIES), ("mistral", "reference"), ("gpt2", "reference")],
)
def test_a_tiny_checkpoint_gives_transformers_greedy_tokens_and_logprobs(family, backend, tmp_path):
    model = tiny.model(family, **FAMILIES[family])
    prompts = [torch.randint(3, tiny.VOCAB_SIZE, (length,)).tolist() for length in (1, 17, 600)]
    assert_matches(tiny.load(tiny.save(model, tmp_path), model_backend=backend), model, prompts, 24)


@pytest.mark.parametrize("backend", ["reference", "transformers"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_gpus_16_bit_arithmetic_stays_near_float32(plain, target, monkeypatch, dtype, backend):
    monkeypatch.setattr(LoadConfig, "arithmetic", lambda *_: dtype)
    monkeypatch.setattr(transformers_backend, "why_unusable", lambda _: "as on a GPU")
    params = SamplingParams(max_tokens=3, prompt_logprobs=0)
    narrow = tiny.with_perfect_draft(target, draft_tokens=4, model_backend=backend)
    scores = [
        [e.logprob for at in result.prompt_logprobs[1:] for e in at.values()]
        for llm in (plain, narrow)
        for result in llm.generate("Once upon", params)
    ]
    assert scores[0] != pytest.approx(scores[1], abs=1e-4)
    assert scores[0] == pytest.approx(scores[1], abs=0.3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("ignore:using the slow reference sampler")
def test_a_gpu_gives_the_cpus_tokens(plain, target, draft):
    params = SamplingParams(seed=1, top_p=0.9, repetition_penalty=1.2, logprobs=1, max_tokens=20)
    llm = LLM(target, draft=draft, draft_tokens=4, device="cuda", kv_cache_tokens=1024)
    assert tiny.ids(llm.generate(["a", "bc"], params)) == tiny.ids(
        plain.generate(["a", "bc"], params)
    )
