"""Our backend beside the harness's own `hf` one."""

import json
import shutil
from functools import partialmethod

import datasets
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

from engine.evaluate.harness import TokenraceLM
from scripts.bench_harness import metrics, write_tasks
from tests import command, tiny

pytestmark = pytest.mark.filterwarnings("ignore:a task's text is longer")

CONTEXT = 48
LONG = "The quick brown fox jumps over the lazy dog. " * 3
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


@pytest.fixture(scope="module", params=["bytes", "sentencepiece", "distilgpt2"])
def backends(request, tmp_path_factory, target):
    model = target if request.param == "bytes" else tiny.DISTILGPT2
    if request.param == "sentencepiece":
        tokenizer = tiny.sentencepiece_tokenizer()
        folder = tmp_path_factory.mktemp("pieces")
        model = tiny.save(tiny.model(vocab_size=len(tokenizer)), folder, tokenizer)
    arguments = f"pretrained={model},max_length={16 if model == tiny.DISTILGPT2 else CONTEXT}"
    return [
        get_model(name).create_from_arg_string(arguments, {"device": "cpu", "batch_size": 1})
        for name in ("tokenrace", "hf")
    ]


def ask(backend, kind, *arguments):
    return getattr(backend, kind)([Instance(kind, {}, each, 0) for each in arguments])


def test_loglikelihoods_are_those_of_hf(backends):
    (greedy,) = ask(backends[1], "generate_until", ("a b", {"max_gen_toks": 1}))
    pairs = [("", "a b"), ("a ", "b"), ("a b", " a"), (LONG, " The end"), ("<s>a", " b é")]
    pairs += [("a b", greedy)] * bool(greedy)
    ours = ask(backends[0], "loglikelihood", *pairs)
    # One at a time: hf mixes up two pairs that split the same text in different places.
    theirs = [ask(backends[1], "loglikelihood", pair)[0] for pair in pairs]
    assert [value for value, _ in ours] == pytest.approx([value for value, _ in theirs], abs=1e-3)
    assert [flag for _, flag in ours] == [flag for _, flag in theirs]


def test_a_continuation_is_greedy_only_if_every_token_is_the_likeliest(tmp_path):
    tokenizer, logits = tiny.byte_tokenizer(), [0.0] * tiny.VOCAB_SIZE
    logits[tokenizer.convert_tokens_to_ids("a")] = 1
    backend = TokenraceLM(pretrained=tiny.save(tiny.constant(logits), tmp_path, tokenizer))
    answers = ask(backend, "loglikelihood", *(("x", each) for each in ("aaa", "baa", "aab")))
    assert [flag for _, flag in answers] == [True, False, False]


def test_rolling_loglikelihoods_are_those_of_hf(backends):
    texts = [(LONG,), ("a",), ("a" * (CONTEXT - 1),), ("a" * (2 * CONTEXT - 1),), ("",)]
    ours, theirs = (ask(each, "loglikelihood_rolling", *texts) for each in backends)
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_generated_texts_are_those_of_hf(backends):
    (whole,) = ask(backends[1], "generate_until", ("a b", {"max_gen_toks": 10}))
    calls = [
        ("a b", {"max_gen_toks": 10}),
        ("a b", {"max_gen_toks": 10, "until": ["never", whole[3:5]], "do_sample": False}),
        (LONG, {"max_new_tokens": 8, "until": "\n", "temperature": 0.0}),
        ("b", {"max_gen_toks": 8, "repetition_penalty": 1.5}),
    ]
    ours, theirs = (ask(each, "generate_until", *calls) for each in backends)
    assert ours == theirs
    assert len(ours[0]) > len(ours[1])


def test_chats_are_written_as_by_hf_with_one_bos(target):
    ours, theirs = TokenraceLM(pretrained=target), get_model("hf")(target, device="cpu")
    for how in ([CHAT], [[*CHAT, {"role": "assistant", "content": "As"}], False]):
        assert ours.apply_chat_template(*how) == theirs.apply_chat_template(*how)
    assert ours.tok_encode(ours.apply_chat_template(CHAT)).count(tiny.BOS) == 1


def test_a_sampled_request_that_is_repeated_gets_new_texts(target):
    call = ("a", {"do_sample": True, "temperature": 2.0, "max_gen_toks": 20, "min_new_tokens": 20})
    assert len(set(ask(TokenraceLM(pretrained=target), "generate_until", call, call, call))) == 3


def test_draft_none_turns_the_default_off_although_the_harness_reads_it_as_unset(target):
    backend = TokenraceLM.create_from_arg_string(f"pretrained={target},draft=none")
    assert backend._config.options.draft == "none"


def test_a_config_and_the_engines_options_reach_the_engine(target, tmp_path):
    (tmp_path / "a.yaml").write_text(f"model: {target}\nquantize: int8\ndraft: self\ntop_k: 1\n")
    arguments = f"config={tmp_path / 'a.yaml'},quantize=none,draft_tokens=2,device=cpu"
    backend = TokenraceLM.create_from_arg_string(arguments, {"device": "cuda:0"})
    call = ("a", {"max_gen_toks": 20})
    plain = ask(TokenraceLM(pretrained=target), "generate_until", call)
    assert ask(backend, "generate_until", call) == plain
    assert backend._engine.stats.drafted_tokens > 0


def test_what_it_cannot_do_is_refused_by_name(target):
    with pytest.raises(ValueError, match="--model_args: unknown option quantise; did you mean"):
        TokenraceLM(pretrained=target, quantise="int8")
    backend = TokenraceLM(pretrained=target, max_length=CONTEXT)
    for settings, cause in [
        ({"num_beams": 4}, "beam search"),
        ({"typical_p": 0.5}, "unknown option typical_p"),
        ({"n": 2}, "unknown option n"),
        ({"do_sample": True}, "needs a temperature above 0"),
        ({}, "max_gen_toks is 256, which leaves a prompt no room"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ask(backend, "generate_until", ("a", settings))
    with pytest.warns(RuntimeWarning, match="its start is cut off"):
        ask(backend, "loglikelihood", (LONG, "a"))


@pytest.fixture(autouse=True)
def no_built_in_tasks(monkeypatch):
    """Listing their thousands of files takes seconds."""
    start = partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", start)


def test_a_call_that_the_harness_refuses_gets_one_line(capfd, target):
    run = command.evaluate(capfd, "lm-eval", "--model", "tokenrace", "-a", f"pretrained={target}")
    assert (run.status, "error: " in run.err, "Traceback" in run.err) == (2, True, False)


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    words = " ".join(f"w{number * number % 13}" for number in range(600))
    return write_tasks(words, tmp_path, documents=3, words=4)


@pytest.mark.exhaustive
def test_tasks_in_the_chat_template_get_hfs_metrics(target, tasks):
    ours, theirs = TokenraceLM(pretrained=target), get_model("hf")(target, device="cpu")
    for task in tasks.values():
        expected = metrics(theirs, task, in_chat=True)
        assert metrics(ours, task, in_chat=True) == pytest.approx(expected, rel=1e-4)


def test_the_command_gives_hfs_metrics_on_tasks_of_all_three_types(capfd, tmp_path, target, tasks):
    model = ["--model_args", f"pretrained={target},max_length=128,trust_remote_code=true"]
    rest = ["--output_path", tmp_path / "out", "--include_path", tmp_path, "--tasks", *tasks]
    assert command.evaluate(capfd, "lm-eval", *model, *rest).status == 0
    (path,) = (tmp_path / "out").rglob("results*.json")
    results, config = (json.loads(path.read_text())[key] for key in ("results", "config"))
    assert (config["model"], config["model_backend"]) == ("tokenrace", "cpu")
    theirs = get_model("hf")(target, device="cpu", max_length=128)
    for name, task in tasks.items():
        for metric, value in metrics(theirs, task).items():
            assert results[name][f"{metric},none"] == pytest.approx(value, rel=1e-4)


def test_a_continuation_that_merges_into_its_context_gets_a_real_score():
    ours, theirs = (
        TokenraceLM(pretrained=tiny.DISTILGPT2),
        get_model("hf")(tiny.DISTILGPT2, device="cpu"),
    )
    context, (token,) = map(ours.tok_encode, ("The sky is bl", "ue"))
    expected = theirs.model(torch.tensor([context])).logits[0, -1].log_softmax(0)[token].item()
    assert ask(ours, "loglikelihood", ("The sky is bl", "ue"))[0][0] == pytest.approx(
        expected, abs=1e-3
    )
    with pytest.raises(ValueError, match="no token to score"):
        ask(ours, "loglikelihood", ("The sky", ""))


@pytest.mark.parametrize(
    "adds", [None, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (True, False))]
)
def test_add_bos_token_means_what_it_does_for_hf(adds):
    arguments = {"pretrained": tiny.DISTILGPT2, "add_bos_token": adds, "device": "cpu"}
    expected = get_model("hf")(**arguments).tok_encode("Hi")
    assert (TokenraceLM(**arguments).tok_encode("Hi"), len(expected)) == (expected, 1 + bool(adds))


def test_the_generation_config_and_a_thoughts_end_count_as_for_hf(target, tmp_path):
    folder = shutil.copytree(target, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"repetition_penalty": 3.0, "eos_token_id": 1}')
    call = ("aaaa bbbb", {"max_gen_toks": 40})
    (whole,) = ask(TokenraceLM(pretrained=folder), "generate_until", call)
    assert [whole] != ask(TokenraceLM(pretrained=target), "generate_until", call)
    letter = next(each for each in whole if each.isascii() and each.isalpha())
    for end in (None, letter, tiny.byte_tokenizer().convert_tokens_to_ids(letter)):
        arguments = {"pretrained": str(folder), "think_end_token": end, "device": "cpu"}
        ours, theirs = TokenraceLM(**arguments), get_model("hf")(**arguments)
        assert ask(ours, "generate_until", call) == ask(theirs, "generate_until", call)


@pytest.mark.parametrize(
    "arguments",
    [
        {"enable_thinking": False},
        {"chat_template_args": {"enable_thinking": False}},
        {"chat_template_kwargs": '{"enable_thinking": false}'},
    ],
)
def test_the_chat_options_reach_the_template(target, arguments):
    template = "{{ enable_thinking }} {{ tools[0].name }}"
    backend = TokenraceLM(
        pretrained=target, chat_template=template, tools=[{"name": "f"}], **arguments
    )
    assert (backend.apply_chat_template(CHAT), backend.chat_template(True)) == ("False f", template)
