import json
import math
import os
import random
from xml.etree import ElementTree

import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM

from engine.evaluate.paired import paired_change
from engine.evaluate.scoring import Score
from tests import command, tiny

ROWS = [
    {"id": f"r{number}", "prompt": f"Row {number}: {'abc ' * number}", "kind": "xy"[number % 2]}
    for number in range(6)
]
FLAGS = ("--max-tokens", 24, "--ignore-eos", "--temperature", 1.5)


@pytest.fixture
def compare(capfd, tmp_path, target, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(b, *flags, a="", rows=ROWS):
        (tmp_path / "a.yaml").write_text(f"model: {target}\n{a}")
        (tmp_path / "b.yaml").write_text(b)
        (tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        files = ["--config", "a.yaml", "--against", "b.yaml", "--input", "rows.jsonl"]
        return command.evaluate(capfd, "compare", *files, *FLAGS, *flags)

    return run


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    network = tiny.blurred(tiny.model(), 0.002)
    return tiny.save(network, tmp_path_factory.mktemp("other"), tiny.byte_tokenizer())


@torch.no_grad()
def perplexity(model, texts):
    """Of pairs of what is given and what is scored."""
    network, losses = AutoModelForCausalLM.from_pretrained(model), []
    for given, scored in texts:
        logits = network(torch.tensor([given + scored])).logits[0, len(given) - 1 : -1]
        losses += (-logits.log_softmax(1)[range(len(scored)), scored]).tolist()
    return math.exp(sum(losses) / len(losses))


@pytest.mark.parametrize("kind", ["model", "self", "ngram", "auto"])
def test_a_draft_moves_nothing(compare, draft, kind):
    b = f"draft: {draft if kind == 'model' else kind}\ndraft_tokens: 3"
    run = compare(b, "--json", "--min-identical", 1, "--max-perplexity-change", 0)
    (report,) = run.records
    assert (run.status, report["overall"]["identical"], report["differences"]) == (0, 6, [])
    plain, drafted = report["overall"]["acceptance"]
    assert plain is None and (kind == "ngram") <= (drafted < 0.5) and 0 <= drafted <= 1
    assert report["settings"]["draft"][0] == "none"
    for name in ("prompts", "replies"):
        assert (report[name]["change"], report[name]["interval"]) == (0, [0, 0])


def test_the_figures_are_those_of_two_jobs_and_of_transformers(compare, capfd, target, other):
    (report,) = compare(f"model: {other}", "--json", "--n", 2, a="seed: 5").records
    job = ["--input", "rows.jsonl", "--seed", 5, "--n", 2, *FLAGS]
    a, b = (
        [
            o["token_ids"]
            for r in command.run(capfd, "--model", m, *job).records
            for o in r["outputs"]
        ]
        for m in (target, other)
    )
    partings = {
        (f"r{index // 2}", index % 2): next(
            (at, [x[at], y[at]]) for at in range(24) if x[at] != y[at]
        )
        for index, (x, y) in enumerate(zip(a, b, strict=True))
        if x != y
    }
    listed = report["differences"]
    assert {(d["id"], d["sample"]): (d["position"], d["token_ids"]) for d in listed} == partings
    assert 0 < report["overall"]["identical"] == 12 - len(partings) < 12
    assert report["overall"]["tokens"] == [12 * 24] * 2

    prompts = [tiny.byte_tokenizer().encode(row["prompt"]) for row in ROWS]
    of_prompts = [perplexity(m, [(p[:1], p[1:]) for p in prompts]) for m in (target, other)]
    twice = [prompt for prompt in prompts for _ in range(2)]
    of_replies = [perplexity(target, zip(twice, side, strict=True)) for side in (a, b)]
    for name, pair in {"prompts": of_prompts, "replies": of_replies}.items():
        assert report[name]["perplexity"] == pytest.approx(pair, rel=1e-5)
        assert report[name]["change"] == pytest.approx(pair[1] / pair[0] - 1, abs=1e-5)
        low, high = report[name]["interval"]
        assert low < report[name]["change"] < high


def test_the_interval_is_scipys_paired_bootstrap():
    rng = random.Random(0)
    counts = [rng.randint(5, 50) for _ in range(60)]
    a = [-count * rng.uniform(1, 5) for count in counts]
    b = [each - count * rng.gauss(0.02, 0.05) for each, count in zip(a, counts, strict=True)]
    rows = [
        [[Score(x, n, False)], [Score(y, n, False)]] for x, y, n in zip(a, b, counts, strict=True)
    ]
    theirs = stats.bootstrap(
        (a, b, counts),
        lambda a, b, counts: math.expm1((a.sum() - b.sum()) / counts.sum()),
        paired=True,
        method="percentile",
        random_state=0,
    )
    assert paired_change(rows).interval == pytest.approx(theirs.confidence_interval, abs=1e-3)
    assert paired_change(rows[:1]).interval is None


def test_lossy_verification_shows_in_the_texts_and_not_in_the_prompts_score(compare, draft):
    run = compare(f"draft: {draft}\nverify: candidates", "--json", "--min-identical", 0.9)
    (report,) = run.records
    assert (run.status, report["prompts"]["change"]) == (4, 0)
    assert report["replies"]["change"] != 0
    assert "of 6 texts are identical, and --min-identical is 0.9" in run.err


def test_each_threshold_fails_only_when_it_is_passed(compare):
    (report,) = compare("quantize: int8", "--json").records
    moved = max(abs(report[name]["change"]) for name in ("prompts", "replies"))
    for flag, passing, failing in [
        ("--max-perplexity-change", moved * 1.01, moved * 0.99),
        ("--min-speedup", 0, 1e6),
    ]:
        assert compare("quantize: int8", flag, passing).status == 0
        run = compare("quantize: int8", flag, failing)
        assert (run.status, flag in run.err, "speed-up" in run.out) == (4, True, True)


def test_a_threshold_that_nothing_measures_fails(compare, capfd, tmp_path):
    flags = ["--max-tokens", 0, "--max-perplexity-change", 1]
    run = compare("", *flags, rows=[{"prompt_token_ids": [5]}])
    assert (run.status, "cannot be judged" in run.err) == (4, True)
    files = ["--config", "a.yaml", "--against", "b.yaml", "--input", "rows.jsonl"]
    compare("")
    (tmp_path / "b.yaml").write_text("max_tokens: 0")
    run = command.evaluate(capfd, "compare", *files, "--max-perplexity-change", 1)
    assert (run.status, "cannot be judged" in run.err) == (4, True)


def test_against_changes_the_first_set_up_unless_it_has_a_model(compare, target):
    assert compare("top_p: 0.5", "--json", a="top_k: 9").records[0]["settings"] == {
        "top_p": [1, 0.5]
    }
    with pytest.warns(RuntimeWarning, match="only A sets top_k"):
        (report,) = compare(f"model: {target}\ntop_p: 0.5", "--json", a="top_k: 9").records
    assert report["settings"] == {"top_k": [9, 0], "top_p": [1, 0.5]}


@pytest.mark.parametrize(
    ("b", "flags", "warning"),
    [
        ("top_k: 2\ntop_p: 0.5", ("--top-k", 3), "--top-k holds for both set-ups"),
        ("draft: self", ("--draft-tokens", 0), "B drafted nothing"),
        ("draft: auto", ("--verify", "candidates"), "B drafted nothing.*in place of auto"),
        ("verify: candidates", (), "verify changes nothing here"),
    ],
)
def test_a_difference_that_has_no_effect_gets_a_warning(compare, b, flags, warning):
    with pytest.warns(RuntimeWarning, match=warning):
        assert compare(b, *flags).status == 0


def test_a_row_that_cannot_be_scored_fails_alone(compare, tmp_path, target):
    broken = tiny.with_nan_embedding(tiny.model(), 9)
    tiny.save(broken, tmp_path / "nan", tiny.byte_tokenizer())
    (tmp_path / "first.yaml").write_text("model: nan\nlogit_bias: {8: 99}")
    rows = [{"id": "bad", "prompt": "a"}, {"id": "good", "prompt": "a", "logit_bias": {"8": 99}}]
    run = compare(f"model: {target}\nlogit_bias: {{9: 99}}", "--config", "first.yaml", rows=rows)
    assert (run.status, "1 of 1" in run.out) == (3, True)
    assert "id bad: in B: A cannot score its reply: BAD_LOGITS" in run.out


def test_a_config_may_be_a_pipe(compare):
    pipe, feed = os.pipe()
    os.write(feed, b"top_k: 2")
    os.close(feed)
    assert compare("", "--json", "--against", f"/dev/fd/{pipe}").records[0]["settings"] == {
        "top_k": [0, 2]
    }
    os.close(pipe)


def test_one_set_ups_chat_and_seed_hold_for_both(compare, target):
    (report,) = compare(f"model: {target}\nseed: 3", "--json", a="chat: true").records
    assert report["overall"]["identical"] == 6
    assert report["prompts"]["tokens"] > compare("", "--json").records[0]["prompts"]["tokens"]


def test_groups_are_reported_apart_and_add_up(compare):
    (report,) = compare("top_k: 1", "--json", "--by", "kind").records
    assert {name: each["texts"] for name, each in report["groups"].items()} == {"x": 3, "y": 3}
    for side in (0, 1):
        *parts, whole = (
            each["tokens"][side] / each["tokens_per_second"][side]
            for each in (*report["groups"].values(), report["overall"])
        )
        assert sum(parts) == pytest.approx(whole)


def test_a_failed_row_is_named_and_left_out(compare):
    rows = [*ROWS[:2], {"id": "bad", "prompt": "x", "top_p": 7}, {"id": "long", "prompt": "x" * 99}]
    run = compare("max_model_len: 64", rows=rows)
    assert run.status == 3
    assert "2 of 2" in run.out and "id bad: top_p" in run.out
    assert "id long: in B: the prompt is too long" in run.out


def test_a_users_text_stays_text_in_the_table_and_the_chart(compare, tmp_path):
    rows = [ROWS[0] | {"kind": "$\\nope$ <b>"}, ROWS[1] | {"kind": "\x1b[2J\nx"}, {"prompt": "a"}]
    run = compare("top_k: 1", "--by", "kind", "--chart", "c.svg", rows=rows)
    drawn = {each.strip() for each in ElementTree.parse(tmp_path / "c.svg").getroot().itertext()}
    for name in ("$\\nope$ <b>", "\\x1b[2J x", "(no value)"):
        assert name in drawn and f"\n{name} " in run.out


@pytest.mark.parametrize(
    ("b", "flags", "cause"),
    [
        ("topp: 1", (), "b.yaml, line 1: unknown option topp"),
        ("model: {target}\nseed: 2", (), "seed is 1 in A and 2 in B"),
        (f"model: {tiny.DISTILGPT2}", (), "have different tokenizers"),
        ("", ("--by", "sort"), "--by sort is not among the rows' other columns: 'kind'"),
        ("quantize: int8", ("--quantize", "none"), "over --against's own, so they do not differ"),
        ("", ("--limit", 0), "no rows to compare"),
        ("max_model_len: 2", (), "every row failed; the first: in B: the prompt is too long"),
        ("", ("--input", "-"), "must be a file"),
        ("", ("--input", "absent.csv"), "absent.csv: No such file"),
        ("", ("--chart", "c.txt"), "must end in .svg, .png or .pdf"),
        ("", ("--chart", "absent/c.png"), "there is no folder absent"),
        ("", ("--min-identical", 95), "min_identical must be a number from 0 to 1"),
    ],
)
def test_a_bad_call_is_refused_with_its_cause(compare, target, b, flags, cause):
    run = compare(b.format(target=target), *flags, a="seed: 1")
    assert (run.status, run.out) == (2, "")
    assert cause in run.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "start with perplexity, compare or lm-eval"),
        (("ppl",), "not 'ppl'"),
        (("compare", "--config", "gpt2"), "give --against"),
        (("compare", "--against", "greedy"), "no model is set"),
        (("compare", "--against", "gpt2"), "no model is set"),
        (("perplexity", "--config", "gpt2"), "give --input"),
    ],
)
def test_an_incomplete_call_says_what_it_lacks(capfd, arguments, cause):
    run = command.evaluate(capfd, *arguments)
    assert (run.status, cause in run.err) == (2, True)


@pytest.mark.parametrize("change", ["b.yaml", "quantize=int8"])
def test_b_changes_a_when_a_flag_names_the_model(capfd, target, tmp_path, monkeypatch, change):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b.yaml").write_text("quantize: int8")
    (tmp_path / "rows.txt").write_text("Hi")
    call = ["--model", target, "--config", "greedy", "--input", "rows.txt", "--max-tokens", 2]
    (report,) = command.evaluate(capfd, "compare", *call, "--against", change, "--json").records
    assert (report["settings"], report["overall"]["cut"]) == (
        {"quantize": ["none", "int8"]},
        [1, 1],
    )
    refused = command.evaluate(capfd, "compare", *call, "--against", "quantise=int8")
    assert (refused.status, "did you mean quantize" in refused.err) == (2, True)


def test_a_difference_comes_with_the_texts_around_it(compare):
    flags = ["--config", "regex=0123456789abcdefA[.]{6}", "--against", "regex=0123456789abcdefB\n"]
    (found, *_) = json.loads(compare("", *flags, "--json").out)["differences"]
    assert (found["before"], found["after"]) == ("6789abcdef", ["A......", "B\n"])
    assert "    A: '...6789abcdefA......'\n    B: '...6789abcdefB\\n'" in compare("", *flags).out


def test_accuracy_is_counted_against_a_column_of_right_answers(compare):
    answers = [" YES", "yes", "no", {"a": 1}, '{"a":1.0}', '{"a": 1}', None, ""]
    rows = [{"prompt": "a", "right": answer} for answer in answers]
    flags = ["--config", "choices=Yes", "--against", 'json_schema={"const": {"a": 1}}']
    flags += ["--answer-column", "right"]
    overall = json.loads(compare("", *flags, "--json", rows=rows).out)["overall"]
    assert [overall[x] for x in ("graded", "accuracy", "right_alone")] == [
        6,
        [2 / 6, 3 / 6],
        [2, 3],
    ]
    assert "all       6      33.3%  50.0%  2" in compare("", *flags, rows=rows).out
    assert "--answer-column right is not among" in compare("", *flags).err


def test_a_column_is_found_in_any_case_and_1_is_not_true(compare):
    rows = [{"prompt": "a", "Right One": answer} for answer in (True, 1, 1.0, 0)]
    flags = ["--choices", "1", "--answer-column", "right_one", "--by", "right-one", "--json"]
    assert json.loads(compare("", *flags, rows=rows).out)["overall"]["accuracy"] == [0.5, 0.5]
