import pytest

from engine import SamplingParams
from tests import tiny

HELLO, A, NEWLINE, END = 31373, 257, 198, 50256


@pytest.fixture(params=["gpt2", "gpt2_with_draft"])
def real(request):
    return request.getfixturevalue(request.param)


def forced(token, **settings):
    return SamplingParams(allowed_token_ids=[token], **settings)


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        (["lo", "ell"], "h", "ell"),
        (["ell", "lo"], "h", "ell"),
        (["llo", "ello"], "h", "ello"),
        (["hellohe", "oh"], "hell", "oh"),
        ("hello", "", "hello"),
    ],
)
def test_the_match_that_ends_first_wins_and_then_the_longest(real, stop, text, reason):
    output = real.generate("Say", forced(HELLO, stop=stop))[0].outputs[0]
    assert (output.text, output.finish_reason, output.stop_reason) == (text, "stop", reason)


def test_a_stop_string_is_not_sought_in_the_prompt_or_across_its_end(real):
    output = real.generate("Say", forced(HELLO, stop=["Say", "yh"], max_tokens=2))[0].outputs[0]
    assert (output.text, output.finish_reason, output.stop_reason) == ("hellohello", "length", None)


def test_a_stop_string_is_found_in_text_that_was_held_back_to_the_end(gpt2):
    params = forced(4210, stop="\ufffd", max_tokens=2)  # a token that reads as a broken character
    output = gpt2.generate("Say", params)[0].outputs[0]
    assert (output.text, output.finish_reason) == ("", "stop")


def test_stop_beats_length(real):
    output = real.generate("Say", forced(A, stop=" a a", max_tokens=2))[0].outputs[0]
    assert (output.text, output.token_ids, output.finish_reason) == ("", [A, A], "stop")


def test_a_stream_holds_back_only_what_may_become_a_stop_string(gpt2):
    assert list(gpt2.stream("Say", forced(A, stop=" a a a"))) == []
    assert list(gpt2.stream("Say", forced(A, stop=" a b", max_tokens=3))) == [" a", " a a"]
    assert list(gpt2.stream("Say", forced(HELLO, stop="low", max_tokens=2))) == ["hel", "lohello"]
    assert list(gpt2.stream("Say", forced(A, stop="b", max_tokens=3))) == [" a"] * 3


def test_a_stop_string_counts_only_after_min_tokens(real):
    output = real.generate("Say", forced(NEWLINE, stop="\n", min_tokens=4))[0].outputs[0]
    assert (output.text, len(output.token_ids), output.finish_reason) == ("\n" * 4, 5, "stop")


def test_min_tokens_counts_the_output_and_not_the_prompt(real):
    params = SamplingParams(logit_bias={END: 100}, min_tokens=3, seed=0)
    output = real.generate([[A] * 10], params)[0].outputs[0]
    assert [token == END for token in output.token_ids] == [False, False, False, True]
    assert output.text == real.tokenizer.decode(output.token_ids[:3])
    assert (output.finish_reason, output.stop_reason) == ("stop", None)


def test_a_stop_id_is_in_the_ids_but_not_in_the_text_even_with_ignore_eos(real):
    output = real.generate("Say", forced(A, stop_token_ids=[A], ignore_eos=True))[0].outputs[0]
    assert (output.text, output.token_ids, output.stop_reason) == ("", [A], A)


def test_a_stop_string_that_is_a_special_token_acts_as_its_id(llm):
    params = SamplingParams(logit_bias={tiny.TURN: 100}, stop="<turn>", min_tokens=2, seed=0)
    output = llm.generate("Say", params)[0].outputs[0]
    assert [token == tiny.TURN for token in output.token_ids] == [False, False, True]
    assert (output.finish_reason, output.stop_reason) == ("stop", "<turn>")


@pytest.mark.parametrize("end", [1, 2])
def test_either_end_id_stops_and_ignore_eos_ignores_both(tmp_path, end):
    model = tiny.model()
    model.generation_config.eos_token_id = [1, 2]
    model.generation_config.max_new_tokens = 2  # only its end tokens count
    llm = tiny.load(tiny.save(model, tmp_path))
    params = [forced(end), forced(end, ignore_eos=True, max_tokens=3)]
    assert tiny.ids(llm.generate([[5], [5]], params)) == [[end], [end] * 3]
