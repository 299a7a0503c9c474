import gzip
import json
import math
import subprocess
import sys

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine.evaluate import text as text_file
from engine.evaluate.perplexity import windows
from engine.modeling.model_runner import ModelRunner
from scripts.transformers_perplexity import perplexity as by_transformers
from tests import command, tiny

TEXT = "\n The café on the corner opens at nine.\n\nIt closes when the last guest has left. \n" * 3


@pytest.fixture
def score(capfd, tmp_path, target):
    def run(*flags, data=None, model=target):
        path = tmp_path / "text.txt"
        path.write_bytes(TEXT.encode() if data is None else data)
        return command.evaluate(capfd, "perplexity", "--model", model, "--input", path, *flags)

    return run


def expected(model, text, context, stride, limit=None):
    ids = AutoTokenizer.from_pretrained(model).encode(text, add_special_tokens=False)[:limit]
    figures = by_transformers(AutoModelForCausalLM.from_pretrained(model), ids, context, stride)
    return pytest.approx(figures, rel=1e-5)


@pytest.mark.parametrize(
    ("stride", "passages"),
    [
        (2, [([0, 1, 2, 3], 3), ([2, 3, 4, 5], 2), ([4, 5, 6, 7], 2), ([6, 7, 8], 1)]),
        (3, [([0, 1, 2, 3], 3), ([3, 4, 5, 6], 3), ([6, 7, 8], 2)]),
        (4, [([0, 1, 2, 3, 4], 4), ([4, 5, 6, 7, 8], 4)]),
    ],
)
def test_windows_score_every_token_but_the_first_once(stride, passages):
    assert list(windows(list(range(9)), 4, stride)) == passages


@pytest.mark.parametrize(("context", "stride"), [(32, None), (33, None), (32, 7), (32, 32), (2, 1)])
def test_it_is_transformers_perplexity_in_the_same_windows(score, target, context, stride):
    run = score("--json", "--max-model-len", context, *["--stride", stride] * bool(stride))
    assert run.records == [expected(target, TEXT, context, stride or context // 2)]
    assert run.records[0]["tokens"] == len(TEXT.encode()) - 1  # so no BOS was added


def test_a_real_model_agrees_with_transformers(score):
    run = score("--json", "--max-model-len", 24, model=tiny.DISTILGPT2)
    assert run.records == [expected(tiny.DISTILGPT2, TEXT, 24, 12)]


def test_equal_logits_give_the_vocabularys_size(score, tmp_path):
    flat = tiny.save(tiny.constant([0.0] * 259), tmp_path / "flat", tiny.byte_tokenizer())
    assert score(model=flat).out == f"perplexity 259.0000 over {len(TEXT.encode()) - 1} tokens\n"


def test_a_limit_keeps_the_first_tokens_and_reads_little_more(score, target, monkeypatch):
    monkeypatch.setattr(text_file, "_FIRST_PIECE", 8)
    run = score("--json", "--limit", 100, data=TEXT.encode() * 1000 + b"\xff")
    assert run.records == [expected(target, TEXT, 1024, 512, limit=100)]
    assert score("--json", "--limit", 10**6).out == score("--json").out


def test_logits_are_made_in_chunks_and_only_for_scored_tokens(score, monkeypatch):
    rows, forward = [], ModelRunner.forward

    def counting(runner, *call):
        rows.append(len(logits := forward(runner, *call)))
        return logits

    monkeypatch.setattr(ModelRunner, "forward", counting)
    run = score("--json", data=TEXT.encode() * 12)
    assert max(rows) <= 512 < 1024 < sum(rows) == run.records[0]["tokens"]


def test_a_recipes_draft_and_sampling_options_change_nothing(score, tmp_path):
    (tmp_path / "a.yaml").write_text("draft: no/such-model\nchat: true\noutput: x\n")
    run = score("--json", "--config", tmp_path / "a.yaml", "--config", "creative")
    assert (run.status, run.out) == (0, score("--json").out)


def test_int8_moves_it_a_little_and_the_summary_says_so(score):
    exact, rounded = score("--json"), score("--json", "--quantize", "int8")
    change = math.log(rounded.records[0]["perplexity"] / exact.records[0]["perplexity"])
    assert 0 < abs(change) < 0.05
    assert "quantize int8" in rounded.err


@pytest.mark.parametrize(
    ("data", "flags"),
    [
        (TEXT.encode("utf-8-sig"), ()),
        (TEXT.replace("\n", "\r\n").encode("utf-16"), ()),
        (gzip.compress(TEXT.encode()), ()),
        (TEXT.encode("cp1252"), ("--encoding", "cp1252")),
    ],
    ids=["bom", "windows", "gzip", "cp1252"],
)
def test_a_text_as_people_save_it_scores_as_the_clean_one(score, data, flags):
    assert score("--json", *flags, data=data).out == score("--json").out != ""


@pytest.mark.parametrize(
    ("data", "flags", "cause"),
    [
        (b"", (), "text.txt: it takes two tokens"),
        (b"a", (), "text.txt: it takes two tokens"),
        (TEXT.encode("cp1252"), (), "text.txt: line 2: not valid UTF-8; name the file's encoding"),
        (gzip.compress(TEXT.encode())[:-9], (), "text.txt: the gzip is damaged"),
        (b"a" * (2**24 + 1), (), "more than 16,777,216 characters"),
        (None, ("--stride", 1025), "stride is 1025, which would skip tokens"),
        (None, ("--stride", 0), "stride must be a whole number, 1 or more"),
        (None, ("--limit", 1), "limit must be a whole number, 2 or more"),
        (None, ("--kv-cache-tokens", 64), "does not fit the cache of 64"),
        (None, ("--input", "absent.txt"), "absent.txt: No such file"),
        (None, ("--strid", 4), "did you mean --stride?"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(score, data, flags, cause):
    run = score(*flags, data=data)
    assert (run.status, run.out) == (2, "")
    assert cause in run.err


def test_a_model_that_cannot_score_the_text_says_why(score, tmp_path, draft):
    tokenizer = tiny.byte_tokenizer()
    broken = tiny.with_nan_embedding(tiny.model(), tokenizer.convert_tokens_to_ids("g"))
    for model, cause in [
        (tiny.save(broken, tmp_path / "nan", tokenizer), "cannot score: BAD_LOGITS"),
        (draft, "the model has no tokenizer"),
    ]:
        run = score(model=model)
        assert (run.status, run.out, cause in run.err) == (2, "", True)


def test_the_module_runs_as_a_command_and_reads_standard_input(score, target):
    call = ["-m", "engine.evaluate", "perplexity", "--model", target, "--input", "-", "--json"]
    out = subprocess.check_output([sys.executable, *call], input=TEXT.encode())
    assert [json.loads(out)] == score("--json").records
