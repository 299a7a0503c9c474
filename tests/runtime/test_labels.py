"""Labels are scored whole, as Transformers scores them, on a prompt that is computed once."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine import SamplingParams
from tests import families, reciting, tiny

LABELS = ["no", "not at all", "né", "a label that runs on past the end of a whole block"]
PARAMS = SamplingParams(labels=LABELS)
CHAT = [{"role": "user", "content": "A question that takes up a few blocks of the cache."}]


@torch.no_grad()
def logprobs(folder, context, endings):
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **tiny.EAGER)
    totals = []
    for ending in endings:
        logits = network(torch.tensor([context + ending])).logits[0, len(context) - 1 : -1]
        totals.append(logits.log_softmax(1)[range(len(ending)), ending].sum())
    return torch.stack(totals).double()


def assert_shares(output, labels, totals):
    assert list(output.label_probs) == labels
    found = torch.tensor([*output.label_probs.values()], dtype=torch.float64)
    assert (found - totals.softmax(0)).abs().max() < 1e-4
    assert (found.log() - totals.log_softmax(0)).abs().max() < 2e-3  # the unlikely ones too
    assert (output.text, output.finish_reason) == (labels[totals.argmax()], "stop")


def encoded(llm, texts, end=()):
    return [[*llm.tokenizer.encode(text, add_special_tokens=False), *end] for text in texts]


def test_the_shares_of_a_real_model_are_those_of_transformers(gpt2):
    labels = [" positive", " negative", " neither good nor bad"]
    (result,) = gpt2.generate("Review: a dull film. Sentiment:", SamplingParams(labels=labels))
    totals = logprobs(tiny.GPT2, result.prompt_token_ids, encoded(gpt2, labels))
    assert_shares(result.outputs[0], labels, totals)


def test_in_a_chat_a_label_is_the_whole_reply_as_the_template_writes_it(llm, target):
    (result,) = llm.chat(CHAT, PARAMS)
    endings = encoded(llm, [f" {label}" for label in LABELS], [tiny.TURN])
    assert_shares(result.outputs[0], LABELS, logprobs(target, result.prompt_token_ids, endings))
    assert result.outputs[0].token_ids == endings[LABELS.index(result.outputs[0].text)]


@pytest.mark.parametrize("backend", ["cpu", "reference", "transformers"])
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_the_prompt_is_computed_once_whatever_its_length(target, backend, prefix_cache):
    llm = tiny.load(target, prefix_cache=prefix_cache, model_backend=backend)
    passes, endings = tiny.embedded(llm), encoded(llm, LABELS)
    for length in (1, 2, 17, 24, 32):
        prompt = [length + 3] * length
        passes.clear()
        (result,) = llm.generate(prompt, PARAMS)
        # Each label reads the prompt's last token, and not its own last one.
        assert sum(map(len, passes)) == length - 1 + sum(map(len, endings))
        assert_shares(result.outputs[0], LABELS, logprobs(target, prompt, endings))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_windows_and_recurrent_state_share_the_prompts_whole_blocks(tmp_path, family):
    folder = tiny.save(families.model(family), tmp_path, tiny.byte_tokenizer())
    llm, prompt = tiny.load(folder, prefix_cache=False), [*range(5, 105)]
    (result,) = llm.generate(prompt, PARAMS)
    assert llm.stats.reused_tokens == 3 * 96
    assert_shares(result.outputs[0], LABELS, logprobs(folder, prompt, encoded(llm, LABELS)))


@pytest.mark.parametrize("options", [{"kv_cache_tokens": 96}, {"max_batch_size": 1}, {}])
def test_a_batch_or_a_small_cache_changes_no_bit(target, plain, options):
    prompts = [[7] * 20 + [9 + length] * length for length in range(0, 25, 2)]
    alone = [plain.generate(prompt, PARAMS)[0].outputs for prompt in prompts]
    each = [PARAMS, SamplingParams(max_tokens=30)] * len(prompts)
    mixed = tiny.load(target, **options).generate([x for x in prompts for _ in "ab"], each)
    assert [result.outputs for result in mixed[::2]] == alone


def test_samples_logprobs_and_a_stream_all_give_the_likeliest_label(plain, target):
    (result,) = plain.generate("Well?", PARAMS.changed({"n": 2, "logprobs": 3, "max_tokens": 1}))
    first, second = result.outputs
    assert (first.label_probs, second.index) == (second.label_probs, 1)
    (total,) = logprobs(target, result.prompt_token_ids, [first.token_ids])
    assert first.cumulative_logprob == pytest.approx(float(total), abs=1e-4)
    assert list(plain.stream("Well?", PARAMS)) == [first.text]


def test_a_label_that_spells_a_special_token_is_text(plain):
    (result,) = plain.generate("a", SamplingParams(labels=["</s>", "</s></s>"]))
    assert (result.outputs[0].text, len(result.outputs[0].token_ids)) == ("</s>", 4)


def test_sentencepiece_adds_no_space_to_a_label(tmp_path):
    made = tiny.sentencepiece_tokenizer()
    llm = tiny.load(tiny.save(tiny.model(vocab_size=len(made)), tmp_path, made))
    (result,) = llm.generate("b", SamplingParams(labels=["a", " a"]))
    endings = [[made.convert_tokens_to_ids(name)] for name in ("a", "▁a")]
    totals = logprobs(tmp_path, result.prompt_token_ids, endings)
    assert_shares(result.outputs[0], ["a", " a"], totals)


@pytest.mark.parametrize("prefill", ["", "<think>\n"])
def test_labels_are_scored_after_each_samples_thought(tmp_path, prefill):
    made = reciting.thinker()
    folder = tiny.save(tiny.model(vocab_size=len(made)), tmp_path, made)
    llm, bias = tiny.load(folder), {made.convert_tokens_to_ids("<think>"): 30}
    params = PARAMS.changed({"n": 2, "seed": 1, "thinking_budget": 5, "logit_bias": bias})
    (result,) = llm.chat(CHAT, params, chat_template_kwargs={"prefill": prefill})
    for output in result.outputs:
        thought = output.token_ids[: output.reasoning_tokens]
        assert made.decode(thought).rstrip().endswith("</think>") and output.reasoning
        endings = encoded(llm, LABELS, [tiny.END])
        assert_shares(output, LABELS, logprobs(folder, result.prompt_token_ids + thought, endings))


def test_a_model_that_may_think_and_does_not_is_scored_at_once(tmp_path):
    llm = reciting.load(tmp_path, "no", reciting.thinker())
    (output,) = llm.chat(reciting.CHAT, PARAMS)[0].outputs
    assert (output.text, output.reasoning, output.reasoning_tokens) == ("no", None, 0)
    assert output.label_probs["no"] > 0.999


def test_a_thought_that_is_cut_gives_no_label(tmp_path):
    llm = reciting.load(tmp_path, "<think>a long thought</think>no", reciting.thinker())
    (result,) = llm.chat(reciting.CHAT, PARAMS.changed({"max_tokens": 7}))
    assert "by max_tokens after 7 tokens" in result.error and "thinking_budget" in result.error
    assert (result.outputs[0].reasoning, result.outputs[0].label_probs) == ("a long", None)


def test_a_label_with_bad_logits_fails_its_request_alone(tmp_path):
    made = tiny.byte_tokenizer()
    network = tiny.model(tie_word_embeddings=False)
    llm = tiny.load(
        tiny.save(tiny.with_nan_embedding(network, made.encode("z")[1]), tmp_path, made)
    )
    each = [SamplingParams(labels=labels) for labels in (["zz", "a"], ["b", "a"])]
    bad, good = llm.generate(["a prompt of more than one block"] * 2, each)
    assert "BAD_LOGITS" in bad.error and bad.outputs[0].finish_reason == "error"
    assert math.fsum(good.outputs[0].label_probs.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labels": ["a", ""]}, "labels has a bad entry: each must be text that is not empty"),
        ({"labels": ["a", "b", "a"]}, "labels has 'a' more than once"),
        ({"labels": "a,b"}, r"labels must have two entries or more, not \['a,b'\]"),
        ({"labels": map(str, range(1001))}, "1,000 entries at most"),
        ({"labels": LABELS, "choices": LABELS}, "choices and labels are set"),
        ({"labels": LABELS, "prompt_logprobs": 0}, "labels and prompt_logprobs are set"),
    ],
)
def test_bad_labels_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams(**settings)


def test_labels_that_this_model_cannot_score_fail_their_request(plain, draft):
    assert (
        "with its longest label, the prompt is too long"
        in plain.generate([5] * 1000, PARAMS)[0].error
    )
    assert (
        "not valid Unicode" in plain.generate("a", SamplingParams(labels=["a", "\ud800"]))[0].error
    )
    assert "labels needs text" in tiny.load(draft).generate([5], PARAMS)[0].error


@pytest.mark.parametrize("start", [40, -10])
def test_prompt_logprobs_from_a_position_reuse_the_context_before_it(target, start):
    llm, prompt = tiny.load(target), [*range(5, 55)]
    whole = SamplingParams(max_tokens=0, prompt_logprobs=2)
    expected = llm.generate(prompt, whole)[0].prompt_logprobs
    passes = tiny.embedded(llm)
    for computed in (17, 10):  # after whole blocks, and then after the context's last tokens too
        (result,) = llm.generate(prompt, whole.changed({"prompt_logprobs_start": start}))
        assert result.prompt_logprobs == [None] * 40 + expected[40:]
        assert len(passes.pop()) == computed
