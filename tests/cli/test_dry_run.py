import json
import shutil

from tests.command import run


def test_a_dry_run_needs_no_weights_writes_nothing_and_counts_by_hand(capfd, target, tmp_path):
    model = shutil.copytree(target, tmp_path / "model", ignore=shutil.ignore_patterns("*.safet*"))
    rows = [{"q": "x" * 60}, {"q": "Hi\x1b"}, {"q": "y" * 20, "n": 2}, {"q": "", "top_p": 2}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    done = run(
        capfd,
        *[
            "--model",
            model,
            "--model-backend",
            "cuda",
            "--device",
            "cuda",
            "--max-model-len",
            50,
            "--max-tokens",
            10,
        ],
        *["--input", tmp_path / "in.jsonl", "--output", tmp_path / "out", "--dry-run"],
        *["--chat", "--template", "Q: {q}", "--row-settings"],
    )
    # A token for each byte, and the template adds 2 special ones and "user: Q: assistant:".
    too_long, bad, *rest = done.out.splitlines()
    assert too_long.startswith("line 1 (id 0): the prompt is too long: its 81 tokens")
    assert bad.startswith("line 4 (id 3): top_p must be")
    assert rest == [
        "--- line 2, as the model will see it (24 tokens)",
        "<s>user: Q: Hi\\x1b<turn>assistant:",
        "---",
        "4 rows, of which 2 would fail",
        "65 prompt tokens; the longest has 41, of 50 possible",
        "28 generated tokens at most",
        "less room than max_tokens is left by 1 prompt",
    ]
    assert (done.status, [*tmp_path.glob("out*")]) == (0, [])
