from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    DynamicCache,
    GenerationConfig,
    StopStringCriteria,
    SuppressTokensLogitsProcessor,
    T5Config,
)

from engine.sampling import SamplingParams, Status, sample
from engine.sampling.transformers import sampler
from tests import tiny
from tests.tiny import END

PAD = 2
PROMPTS = [[40, 41, 42, 43, 44], [50, 51], [60]]
GREEDY = SamplingParams(temperature=0)
SEEDED = SamplingParams(temperature=1.5, top_p=0.95, repetition_penalty=1.3, seed=7)


@pytest.fixture(scope="module")
def llama():
    return tiny.model()


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def model(request):
    return tiny.model(request.param)


def padded(prompts, pad=PAD):
    width = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[pad] * (width - len(ids)) + ids for ids in prompts]),
        "attention_mask": torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts]),
    }


def generate(model, params, prompts=PROMPTS, **options):
    """The new ids of each row."""
    options = {"max_new_tokens": 12, "pad_token_id": PAD} | padded(prompts) | options
    ids = model.generate(custom_generate=sampler(params), **options)
    return ids[:, options["input_ids"].shape[1] :].tolist()


def favouring(*tokens, **changes):
    """A model of 8 tokens that always likes these best, in this order."""
    logits = torch.zeros(8)
    logits[list(tokens)] = 3 - 0.1 * torch.arange(len(tokens))
    return tiny.constant(logits, **changes)


def embedded(model):
    ids = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: ids.extend(inputs[0].flatten().tolist())
    )
    return ids


@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 2}],
    ids=str,
)
def test_greedy_rows_match_transformers_own_up_to_their_padding(model, options):
    end = generate(model, GREEDY)[1][3]
    options = options | {"max_new_tokens": 12, "pad_token_id": PAD, "eos_token_id": [END, end]}
    expected = model.generate(**padded(PROMPTS), **options)[:, 5:].tolist()
    assert expected[1][-1] == PAD
    assert generate(model, GREEDY, **options) == expected


@pytest.mark.parametrize(
    "changes", [{}, {"top_k": 20, "frequency_penalty": 0.5, "logit_bias": {END: 30}}], ids=str
)
def test_row_0_draws_what_the_engine_draws(llama, plain, changes):
    params = replace(SEEDED, max_tokens=12, min_tokens=6, **changes)
    expected = tiny.ids(plain.generate([PROMPTS[0]], params))
    assert generate(llama, params, PROMPTS[:1], attention_mask=None) == expected


def test_row_i_draws_the_engines_sample_i_of_its_unpadded_prompt(llama, plain):
    params = replace(SEEDED, max_tokens=12, ignore_eos=True)
    results = plain.generate(PROMPTS, replace(params, n=3))
    expected = [result.outputs[row].token_ids for row, result in enumerate(results)]
    assert generate(llama, params) == expected


def test_num_return_sequences_gives_the_engines_n_samples(llama, plain):
    params = replace(SEEDED, max_tokens=12, ignore_eos=True)
    expected = tiny.ids(plain.generate([PROMPTS[0]], replace(params, n=3)))
    assert generate(llama, params, PROMPTS[:1], num_return_sequences=3, do_sample=True) == expected


def test_left_padding_changes_no_token(model):
    alone = generate(model, replace(SEEDED, ignore_eos=True), [PROMPTS[1]])
    beside = generate(model, replace(SEEDED, ignore_eos=True), [PROMPTS[1], PROMPTS[0]])
    assert beside[0] == alone[0]


@pytest.mark.parametrize("options", [{}, {"attention_mask": None}], ids=["given", "inferred"])
def test_the_prompt_is_penalised_and_its_padding_is_not(options):
    params = replace(GREEDY, repetition_penalty=2, max_tokens=1)

    assert generate(favouring(5, PAD, 6), params, [[5], [4, 4]], **options) == [[PAD], [5]]


def test_with_no_seed_every_call_and_row_has_its_own_text(llama):
    decode = sampler(SamplingParams(temperature=5, ignore_eos=True))
    inputs = padded([[40], [40]])
    calls = [llama.generate(**inputs, max_new_tokens=12, custom_generate=decode) for _ in range(2)]
    assert len(torch.cat(calls).unique(dim=0)) == 4


def test_the_draw_of_params_wins_over_the_calls(llama):
    assert generate(llama, SEEDED, do_sample=True, temperature=0.1, top_k=1) == generate(
        llama, SEEDED
    )


@pytest.mark.parametrize(
    "options",
    [
        {"bad_words_ids": [[5], [6, 7]]},
        {"prefix_allowed_tokens_fn": lambda row, ids: [3 + row, 7]},
        {"logits_processor": [SuppressTokensLogitsProcessor([5, 6])]},
        {"no_repeat_ngram_size": 2},
        {"min_new_tokens": 3, "eos_token_id": 5},
        {"repetition_penalty": 2.0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_restricts_transformers_own_rows_restricts_ours(options):
    model, inputs = favouring(5, 6, 7, 3, 4), padded([[4], [3]])
    expected = model.generate(**inputs, max_new_tokens=12, pad_token_id=PAD, **options)
    assert (
        generate(model, GREEDY, [[4], [3]], **options) == expected[:, 1:].tolist() != [[5] * 12] * 2
    )


def test_params_that_set_no_draw_take_the_calls_or_the_models():
    model, unset = tiny.model(), SamplingParams(seed=7)
    expected = generate(model, replace(unset, temperature=0.6, top_k=50))
    assert generate(model, unset, do_sample=True, temperature=0.6, top_k=50) == expected
    assert generate(model, unset, do_sample=False) == generate(model, GREEDY)
    assert generate(model, unset) == generate(model, replace(unset, top_k=0)) != expected
    model.generation_config.update(do_sample=True, temperature=0.6, top_k=50)
    assert generate(model, unset) == expected


def test_an_unset_max_tokens_leaves_the_length_to_the_call():
    assert generate(favouring(5), GREEDY, [[4]], max_new_tokens=300) == [[5] * 300]


@pytest.mark.filterwarnings("ignore:.*max_length")
def test_max_tokens_takes_the_place_of_transformers_default_length():
    params = replace(GREEDY, max_tokens=30)
    assert generate(favouring(5), params, [[4]], max_new_tokens=None) == [[5] * 30]


@pytest.mark.parametrize(
    ("max_tokens", "max_new_tokens", "length"), [(3, 5, 3), (5, 3, 3), (None, 25, 25), (0, 5, 0)]
)
def test_the_lower_of_the_two_limits_ends_a_row(max_tokens, max_new_tokens, length):
    params = replace(GREEDY, max_tokens=max_tokens)
    assert generate(favouring(5), params, [[4]], max_new_tokens=max_new_tokens) == [[5] * length]


def test_transformers_default_of_20_new_tokens_holds_and_it_warns():
    with pytest.warns(UserWarning, match="max_length"):
        assert generate(favouring(5), GREEDY, [[4]], max_new_tokens=None) == [[5] * 20]


@pytest.mark.parametrize("max_tokens", [None, 128])
def test_rows_end_when_the_longest_fills_the_context(max_tokens):
    model = favouring(5, max_position_embeddings=6)
    params = replace(GREEDY, max_tokens=max_tokens)
    assert generate(model, params, [[4], [4, 4]]) == [[5] * 4] * 2
    with pytest.raises(ValueError, match="the prompt is too long"):
        generate(model, params, [[4] * 6])


def test_min_tokens_holds_back_every_end_token_of_the_generation_config():
    params = replace(GREEDY, min_tokens=2)
    assert generate(favouring(6, END, 5), params, [[4]], eos_token_id=[END, 6]) == [[5, 5, 6]]


def test_ignore_eos_makes_the_end_token_an_ordinary_one():
    params = replace(GREEDY, ignore_eos=True, min_tokens=2)
    assert generate(favouring(END), params, [[4]], max_new_tokens=4) == [[END] * 4]


def test_an_end_token_past_the_vocabulary_is_harmless():
    options = {"eos_token_id": 8, "pad_token_id": None, "max_new_tokens": 2}
    assert generate(favouring(5), GREEDY, [[4]], **options) == [[5, 5]]


@pytest.mark.parametrize(
    ("pad_token_id", "eos_token_id", "padding"), [(PAD, END, PAD), (None, 3, 3), (None, None, 0)]
)
def test_a_stop_token_ends_its_row_which_is_then_padded(pad_token_id, eos_token_id, padding):
    model = favouring(5, 6, eos_token_id=eos_token_id)
    params = replace(GREEDY, repetition_penalty=2, stop_token_ids=[6])
    assert generate(model, params, [[5], [4]], pad_token_id=pad_token_id) == [[6, padding], [5, 6]]


def test_a_stopping_criterion_ends_only_its_row_and_for_good():
    def criterion(ids, scores):
        return torch.tensor([ids.shape[1] == 3, False])

    rows = generate(favouring(5), GREEDY, [[4], [4]], stopping_criteria=[criterion])
    assert rows == [[5, 5] + [PAD] * 10, [5] * 12]


def test_stop_strings_work_only_as_a_stopping_criterion(llama):
    tokenizer = tiny.byte_tokenizer()
    params = replace(GREEDY, allowed_token_ids=[tokenizer.convert_tokens_to_ids("a")])
    with pytest.raises(ValueError, match="tokenizer"):
        generate(llama, params, stop_strings=["aaa"], tokenizer=tokenizer)
    criteria = [StopStringCriteria(tokenizer, ["aaa"])]
    assert tokenizer.decode(generate(llama, params, stopping_criteria=criteria)[0]) == "aaa"


def test_a_streamer_gets_what_transformers_gives_it_and_its_end_even_on_a_refusal(llama):
    ours, theirs = Mock(), Mock()
    generate(llama, GREEDY, PROMPTS[:1], streamer=ours)
    llama.generate(**padded(PROMPTS[:1]), max_new_tokens=12, streamer=theirs)
    assert str(ours.mock_calls) == str(theirs.mock_calls)
    with pytest.raises(ValueError, match="typical_p"):
        generate(llama, GREEDY, PROMPTS[:1], streamer=ours, do_sample=True, typical_p=0.5)
    assert ours.end.call_count == 2


@pytest.mark.filterwarnings("ignore:.*past_key_values")  # later releases call it `cache`
def test_a_returned_cache_spares_the_next_call_its_prefill():
    model = tiny.model()
    expected = generate(model, GREEDY, PROMPTS[:1])[0]
    first = model.generate(
        **padded(PROMPTS[:1]),
        max_new_tokens=4,
        return_dict_in_generate=True,
        custom_generate=sampler(GREEDY),
    )
    sequences, cache = first.to_tuple()
    assert isinstance(cache, DynamicCache)
    seen = embedded(model)
    rest = generate(model, GREEDY, sequences.tolist(), past_key_values=cache, max_new_tokens=8)
    assert rest == [expected[4:]]
    assert seen == expected[3:-1]


def test_the_head_computes_only_the_last_position():
    model, lengths = tiny.model(), set()
    model.lm_head.register_forward_hook(lambda _, __, logits: lengths.add(logits.shape[1]))
    generate(model, GREEDY)
    assert lengths == {1}


def test_a_step_reads_the_draws_once(llama, monkeypatch):
    drawn, reads = [], []

    def recorded(*args, **options):
        drawn.append(sample(*args, **options))
        return drawn[-1]

    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: reads.append(len(drawn)) or tensor)
    monkeypatch.setattr("engine.sampling.gate.sample", recorded)
    llama.generate(**padded(PROMPTS), max_new_tokens=3, custom_generate=sampler(GREEDY))
    assert [step for step in reads if step] == [1, 2, 3]


def test_a_row_with_nan_logits_ends_alone_with_one_warning():
    model = tiny.model(tie_word_embeddings=False)
    clean = generate(model, SEEDED)
    with pytest.warns(RuntimeWarning, match="row 1 ends with BAD_LOGITS") as caught:
        rows = generate(tiny.with_nan_embedding(model, clean[1][2]), SEEDED)
    assert rows == [clean[0], clean[1][:3] + [PAD] * 9, clean[2]]
    assert len(caught) == 1


def test_a_row_with_no_candidate_ends_with_its_cause(llama):
    params = replace(GREEDY, allowed_token_ids=[END], min_tokens=1)
    with pytest.warns(RuntimeWarning, match="row 0 ends with NO_CANDIDATE"):
        assert generate(llama, params, [[40]]) == [[PAD]]


@pytest.mark.parametrize(
    ("token", "status", "named"),
    [
        (-1, Status.OK, "token id -1"),
        (tiny.VOCAB_SIZE, Status.OK, f"token id {tiny.VOCAB_SIZE}"),
        (-1, Status.BAD_LOGITS, "token id -1"),
        (200, Status.UNWRITTEN, r"no token \(status 3\)"),
        (200, 77, r"no token \(status 77\)"),
    ],
)
def test_a_backends_fault_is_mended_before_anything_sees_it(
    llama, monkeypatch, token, status, named
):
    expected = generate(llama, SEEDED)

    def faulty(logits, batch, bitmask, backend):
        out = sample(logits, batch, backend=backend)
        if backend != "reference":
            out.token_ids[1], out.status[1] = token, status
        return out

    def criterion(ids, scores):
        assert ids[1, -1] != token
        return torch.zeros(3, dtype=torch.bool)

    monkeypatch.setattr("engine.sampling.gate.sample", faulty)
    with pytest.warns(RuntimeWarning, match=f"{named}.*reference"):
        assert generate(llama, SEEDED, stopping_criteria=[criterion]) == expected


def test_a_token_that_the_head_has_and_the_embedding_lacks_is_never_drawn():
    model = favouring(7, 5)
    model.set_input_embeddings(torch.nn.Embedding(7, 32))
    assert generate(model, GREEDY, [[4]], max_new_tokens=2) == [[5, 5]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (padded([[4, 8]]), "input_ids has token id 8"),
        (padded([[4], [4, 4]], pad=-1), "input_ids has token id -1"),
        ({"pad_token_id": 8}, "pad_token_id has token id 8"),
    ],
)
def test_an_id_that_the_head_lacks_is_refused_before_the_model_runs(options, message):
    model = favouring(5)
    model.set_input_embeddings(torch.nn.Embedding(9, 32))
    seen = embedded(model)
    with pytest.raises(ValueError, match=message):
        generate(model, GREEDY, [[4]], **options)
    assert seen == []


@pytest.mark.parametrize(
    ("name", "value"), [("stop", ["."]), ("n", 2), ("logprobs", 0), ("prompt_logprobs", 0)]
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        sampler(SamplingParams(**{name: value}))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_beams", 2),
        ("penalty_alpha", 0.5),
        ("dola_layers", "high"),
        ("force_words_ids", [[5]]),
        ("prompt_lookup_num_tokens", 3),
        ("synced_gpus", True),
        ("assistant_model", tiny.model()),
        ("output_scores", True),
        ("output_logits", True),
        ("output_attentions", True),
        ("output_hidden_states", True),
    ],
)
def test_an_option_of_generate_that_cannot_be_honoured_is_refused_by_name(llama, name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        generate(llama, GREEDY, return_dict_in_generate=True, **{name: value})


def test_embeddings_with_no_ids_are_refused(llama):
    embeddings = torch.zeros(1, 3, 32)
    with pytest.raises(ValueError, match="inputs_embeds alone"):
        llama.generate(inputs_embeds=embeddings, max_new_tokens=2, custom_generate=sampler(GREEDY))


def test_an_encoder_decoder_is_refused():
    sizes = {"vocab_size": 64, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    model = AutoModelForSeq2SeqLM.from_config(T5Config(decoder_start_token_id=0, **sizes))
    with pytest.raises(ValueError, match="encoder-decoder"):
        generate(model, GREEDY)


def test_a_list_of_params_is_refused():
    with pytest.raises(ValueError, match="one SamplingParams, not a list"):
        sampler([SamplingParams()])


def test_with_no_seed_torchs_own_repeats_a_call(llama):
    texts = []
    for _ in range(2):
        torch.manual_seed(3)
        texts.append(generate(llama, SamplingParams(temperature=5)))
    assert texts[0] == texts[1]


def test_a_generation_config_that_is_passed_counts_as_keywords_do(llama):
    config = GenerationConfig(do_sample=False, max_new_tokens=12)
    decode = sampler(SamplingParams())
    ids = llama.generate(**padded(PROMPTS[:1]), generation_config=config, custom_generate=decode)
    assert ids[:, 5:].tolist() == generate(llama, GREEDY, PROMPTS[:1])
