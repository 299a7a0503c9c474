"""The command: --prompt, --help, bad calls and signals."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from engine import SamplingParams
from engine.cli import main as cli
from engine.cli.summary import summary
from engine.options.call import Call
from engine.options.chat import ChatOptions
from engine.options.declare import by_name
from engine.options.evaluate import CompareOptions, PerplexityOptions
from engine.options.flags import as_flag
from engine.outputs import Stats
from engine.runtime.config import EngineConfig
from tests import tiny
from tests.command import run

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "engine.generate"]
OPTIONS = [*by_name(Call.groups().values()).values()]


def test_the_readmes_command_streams_gpt2_with_a_draft_and_the_native_sampler(gpt2):
    configs = ["--config", "models/gpt2.yaml", "--config", "configs/creative.yaml"]
    flags = ["--prompt", "Once upon a time", "--max-tokens", "16", "--seed", "7", "--device", "cpu"]
    flags += ["--draft-tokens", "4"]  # auto would depend on the clock
    done = subprocess.run(COMMAND + configs + flags, cwd=ROOT, capture_output=True, check=True)
    params = SamplingParams(
        temperature=0.9, top_p=0.95, repetition_penalty=1.1, max_tokens=16, seed=7
    )
    assert done.stdout.decode() == gpt2.generate("Once upon a time", params)[0].outputs[0].text
    last = r"[\d.]+ tokens/s \| \d+% of \d+ drafted tokens accepted \| seed 7 \| "
    last += r"model cpu \| sampler cpu\n$"
    assert re.search(last, done.stderr.decode())


@pytest.mark.parametrize(
    ("options", "accepted", "parts"),
    [
        ({}, 0, []),
        ({}, 3, ["3 tokens from drafts"]),
        ({"draft": "ngram"}, 0, ["0% of 4 drafted tokens accepted"]),
        ({"draft_tokens": 2}, 3, ["75% of 4 drafted tokens accepted"]),
    ],
)
def test_the_summary_gives_an_acceptance_rate_only_for_a_draft_that_was_asked_for(
    target, options, accepted, parts
):
    call = Call.pick({"model": str(target), "device": "cpu"} | options)
    stats = Stats(drafted_tokens=4, accepted_tokens=accepted)
    line = summary(stats, call, EngineConfig(call.engine), 0, 0, is_plain=False)
    assert [part for part in line.split(" | ") if "draft" in part] == parts


def test_the_printed_seed_gives_the_text_again(capfd, target):
    call = ["--model", target, "--prompt", "Hi", "--max-tokens", 12, "--ignore-eos"]
    first = run(capfd, *call)
    assert run(capfd, *call, "--seed", re.search(r"seed (\d+)", first.err)[1]).out == first.out


def test_a_chat_prompt_with_several_samples_prints_each(capfd, target, plain):
    params = SamplingParams(n=2, seed=1, max_tokens=8)
    outputs = plain.chat([[{"role": "user", "content": "Hi"}]], params)[0].outputs
    flags = ["--chat", "--n", 2, "--seed", 1, "--max-tokens", 8]
    done = run(capfd, "--model", target, "--prompt", "Hi", *flags)
    assert done.out == f"{outputs[0].text}\n---\n{outputs[1].text}"


def test_a_prompt_that_fails_midway_is_status_3(capfd, target):
    masks = ["--allowed-token-ids", 5, "--banned-token-ids", 5]
    done = run(capfd, "--model", target, "--prompt", "Hi", *masks)
    assert done.status == 3
    assert "error: NO_CANDIDATE" in done.err


def test_help_shows_every_option_with_its_default_and_needs_no_torch():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    entries = {entry.split()[0].rstrip(","): entry for entry in done.stdout.split("\n  --")[1:]}
    for option in OPTIONS:
        assert "(default:" in entries[option.name.replace("_", "-")]
    assert "(default: 128)" in " ".join(entries["max-tokens"].split())
    assert not re.search(r"\| +(torch|transformers)$", done.stderr, re.MULTILINE)


def test_the_tokenrace_command_generates_with_or_without_the_word(capfd, target):
    call = ["--model", target, "--prompt", "Hi", "--seed", 1, "--max-tokens", 8]
    texts = {run(capfd, *word, *call, main=cli.main).out for word in ([], ["generate"])}
    assert texts == {run(capfd, *call).out}
    assert re.fullmatch(r"tokenrace \d\S+\n", run(capfd, "--version", main=cli.main).out)


@pytest.mark.parametrize("name", ["perplexity", "compare"])
def test_evaluates_help_needs_no_torch(name):
    command = [sys.executable, "-X", "importtime", "-m", "engine.evaluate", name, "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--quantize" in done.stdout
    assert not re.search(r"\| +(torch|transformers)$", done.stderr, re.MULTILINE)


def test_the_manual_lists_every_option_of_evaluate():
    manual = (ROOT / "docs" / "evaluating.md").read_text()
    names = by_name([PerplexityOptions, CompareOptions]).keys() - by_name([ChatOptions]).keys()
    assert [name for name in names if f"`{as_flag(name)}" not in manual] == []


def test_the_manual_lists_every_option():
    manual = (ROOT / "docs" / "options.md").read_text()
    assert [option.name for option in OPTIONS if f"| `{option.name}` |" not in manual] == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("--prompt a", "no model is set"),
        ("--model TARGET", "either --prompt or --input"),
        ("--model TARGET --prompt a --input b", "either --prompt or --input"),
        ("--model TARGET --prompt a --output b", "--output goes with --input"),
        ("--model TARGET --prompt a --dry-run", "--dry-run goes with --input"),
        ("--model TARGET --input b --workers 2", "--workers goes with --ray"),
        ("--model TARGET --input b --retry-errors", "--retry-errors needs earlier results"),
        ("--model TARGET --input b --shard 3/3", "shard must be I/N with I from 0"),
        ("--model TARGET --prompt a --tempreature 1", "did you mean --temperature"),
        ("--model TARGET --prompt a --config none.yaml", "none.yaml: No such file"),
        ("--model TARGET --input none.jsonl", "none.jsonl: No such file"),
        ("--model TARGET --input TARGET", "Is a directory"),
        ("--model TARGET --input TARGET/config.json --output no/out", "there is no folder no"),
        (
            "--model TARGET --input TARGET/config.json --input-format text --stop-token-ids 999",
            "token id 999",
        ),
        ("--model ./no/folder --prompt a", "cannot load model ./no/folder"),
        ("--model TARGET --prompt abc --max-model-len 3", "prompt is too long"),
        ("--model TARGET --prompt a --kv-cache-tokens 99999999999999", "too little memory"),
        (f"--model {tiny.GPT2} --prompt a --chat", "no chat template"),
    ],
)
def test_a_bad_call_gets_one_line_and_status_2(capfd, target, call, message):
    done = run(capfd, *(word.replace("TARGET", target) for word in call.split()))
    assert (done.status, done.out) == (2, "")
    assert re.fullmatch(f"error: .*{message}.*\n", done.err)


def test_a_model_that_the_hub_does_not_provide_gets_one_line_and_status_2():
    command = [*COMMAND, "--model", "nobody/nothing", "--prompt", "a"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=ROOT, env=offline, capture_output=True, text=True)
    assert done.returncode == 2
    assert re.fullmatch("error: cannot load model nobody/nothing: .*\n", done.stderr)


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, 130), pytest.param(signal.SIGTERM, 143, marks=pytest.mark.exhaustive)],
)
def test_a_signal_ends_the_command_with_its_status_and_no_traceback(target, number, status):
    flags = ["--model", target, "--prompt", "a", "--ignore-eos", "--n", "1000"]
    with subprocess.Popen(
        COMMAND + flags, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout.read(1)
        process.send_signal(number)
        _, errors = process.communicate()
    assert process.returncode == status
    assert b"Traceback" not in errors


@pytest.mark.exhaustive
def test_the_summary_is_the_last_line_with_all_of_transformers_imported(target):
    flags = ["--model", target, "--model-backend", "transformers", "--prompt", "a"]
    done = subprocess.run(COMMAND + flags, cwd=ROOT, capture_output=True, check=True)
    assert b"model transformers" in done.stderr.splitlines()[-1]
