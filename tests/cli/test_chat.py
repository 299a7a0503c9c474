"""The command with no --prompt and no --input: a chat on a terminal, or a prompt in a pipe."""

import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from engine import SamplingParams
from engine.runtime.decode_step import DecodeStep
from tests import reciting, tiny
from tests.command import run

OWN_TERMINAL = "import os; os.login_tty(0); from engine.cli.main import run; run()"


def test_on_a_real_terminal_ctrl_c_ends_the_reply_and_the_cache_is_reused(tmp_path):
    network = tiny.model(max_position_embeddings=2**20)
    folder = tiny.save(network, tmp_path, made := tiny.byte_tokenizer())
    flags = ["--model", folder, "--device", "cpu", "--chat", "--no-stop-loops"]
    flags += ["--allowed-token-ids", str(made.encode("#")[-1])]
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([sys.executable, "-c", OWN_TERMINAL, *flags], **streams) as chat:
        os.close(theirs)

        def answer(pattern, keys):
            seen = b""
            while not re.search(pattern, seen):
                seen += os.read(ours, 4096)
            os.write(ours, keys)
            return seen

        try:
            for message in (b"A first message, of several blocks.\r", b"And a second.\r"):
                answer(b"> ", message)
                answer(b"###", b"\x03")  # this reply would never end
            answer(b"> ", b"\x04")
            last = answer(b"sampler ", b"")
            assert chat.wait() == 0
        finally:
            chat.kill()
            os.close(ours)
    assert int(re.search(rb"(\d+) tokens from the prefix cache", last)[1]) >= 48


@pytest.fixture
def typing(capfd, monkeypatch):
    def chat(lines, *flags):
        def typed(prompt, rest=iter([*lines, EOFError])):  # noqa: B008
            if isinstance(line := next(rest), str):
                return line
            raise line

        monkeypatch.setattr("builtins.input", typed)
        monkeypatch.setattr(os, "isatty", lambda descriptor: descriptor == 0)
        return run(capfd, "--chat", "--device", "cpu", *flags)

    return chat


def test_each_reply_is_that_of_the_chat_so_far(typing, plain, target):
    flags = ["--model", target, "--seed", 3, "--max-tokens", 6, "--regex", "[a-z]{6}"]
    done = typing(
        ["Hi", KeyboardInterrupt, "", "More", "x" * 2000, "/clear", "Hi", "/exit", "Hi"], *flags
    )
    params, chat = SamplingParams(seed=3, regex="[a-z]{6}"), [*reciting.CHAT]
    first = plain.chat(chat, params)[0].outputs[0].text
    chat += [{"role": "assistant", "content": first}, {"role": "user", "content": "More"}]
    second = plain.chat(chat, params)[0].outputs[0].text
    assert (done.status, done.out.split()) == (0, [first, second, first])
    assert "the prompt is too long" in done.err and "/clear starts anew" in done.err


def test_what_was_shown_before_ctrl_c_stays_in_the_chat(typing, target, monkeypatch):
    prompts, step = [], DecodeStep.run

    def interrupted(self, batch):
        if (sequence := batch[0].sequence).generated == 3:
            prompts.append(self.vocabulary.decode(sequence.prompt_ids))
            signal.raise_signal(signal.SIGINT)
        return step(self, batch)

    monkeypatch.setattr(DecodeStep, "run", interrupted)
    # With no draft, a step makes one token.
    done = typing(["Hi", "More"], "--model", target, "--regex", "a{9}", "--draft", "none")
    assert (done.status, done.out.split()) == (0, ["aaa", "aaa"])
    assert "assistant: aaa<turn>user: More" in prompts[1]


def test_a_thought_goes_to_standard_error_and_no_reply_controls_the_terminal(
    typing, capfd, tmp_path
):
    folder = reciting.save(tmp_path, "<think>Hm\x1b[2J</think>a\x1b[2J", reciting.thinker())
    done = typing(["Hi"], "--model", folder, "--temperature", 0)
    assert (done.out.strip(), "Hm\\x1b[2J\n" in done.err) == ("a\\x1b[2J", True)
    once = run(capfd, "--model", folder, "--chat", "--prompt", "Hi", "--temperature", 0)
    assert (once.out, "Hm\\x1b[2J\n" in once.err) == ("a\x1b[2J", True)


@pytest.mark.parametrize("text", ["Hi\n", ""])
def test_a_piped_prompt_needs_no_flag(capfd, monkeypatch, target, text):
    flags, (read, write) = ["--model", target, "--labels", "yes", "no", "--chat"], os.pipe()
    os.write(write, text.encode())
    os.close(write)
    with open(read) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        done = run(capfd, *flags)
    if text:
        assert (done.status, done.out) == (0, run(capfd, *flags, "--prompt", "Hi").out)
        assert re.search(rf"^{done.out} [01]\.\d+, (yes|no) 0\.\d+$", done.err, re.MULTILINE)
    else:
        assert (done.status, "standard input is empty" in done.err) == (2, True)
