"""Shows how a job's time and memory grow with its rows, on a model so small that they dominate."""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TOKENIZER = "distilbert/distilgpt2"
# In a process of its own, since a child's peak memory starts from its parent's.
SAVE_MODEL = """
import sys, transformers as t
t.GPT2LMHeadModel(t.GPT2Config(n_embd=16, n_layer=1, n_head=1)).save_pretrained(sys.argv[1])
t.AutoTokenizer.from_pretrained(sys.argv[2]).save_pretrained(sys.argv[1])
"""


def measure(folder: Path, rows: int, draft: str) -> tuple[float, float]:
    """The whole command's seconds and peak megabytes."""
    source, results = folder / "tickets.csv", folder / f"{rows}.jsonl"
    with source.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "body", "team"])
        writer.writerows([f"T-{row}", f"Order {row} is late.", row % 7] for row in range(rows))
    command = [sys.executable, "-m", "engine.generate", "--model", str(folder / "model")]
    command += ["--input", str(source), "--output", str(results), "--template", "Ticket: {body}"]
    start = time.perf_counter()
    process = subprocess.Popen([*command, "--max-tokens", "4", "--device", "cpu", "--draft", draft])
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    with results.open("rb") as file:
        if status or sum(1 for _ in file) != rows:
            sys.exit(f"the job of {rows} rows failed")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", type=int, default=20_000, help="the larger job has ten times as many"
    )
    parser.add_argument("--draft", default="none", help="auto adds the lookup's time and memory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        subprocess.run([sys.executable, "-c", SAVE_MODEL, f"{name}/model", TOKENIZER], check=True)
        figures = {x: measure(Path(name), x, args.draft) for x in (1, args.rows, 10 * args.rows)}
    print("| rows | seconds | peak MB |\n|---|---|---|")
    for count, (seconds, megabytes) in figures.items():
        print(f"| {count:,} | {seconds:.1f} | {megabytes:,.0f} |")
    (start_up, _), (short, less), (long, more) = figures.values()
    print(f"\n{long / short:.1f} times the time, and {more - less:.0f} MB more")
    print(f"{(long - start_up) / (short - start_up):.1f} times the time without the start-up")


if __name__ == "__main__":
    main()
