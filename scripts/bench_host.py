"""Times the engine's own work for each token, beside an earlier commit's.

The model has one tiny layer, so nearly all of the time is the step loop's, which limits a GPU.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
SEQUENCES, PROMPT_TOKENS, TOKENS, VOCAB_SIZE = 256, 8, 128, 512
# Each case's prompts, the spread of their outputs' lengths, and its settings.
CASES: dict[str, tuple[int, int, dict[str, Any]]] = {
    "decoding": (SEQUENCES, 0, {}),
    "requests that come and go": (3 * SEQUENCES, 64, {}),
    "logprobs 5": (SEQUENCES, 0, {"logprobs": 5}),
}


def save_model(folder: Path) -> None:
    import tokenizers
    import torch
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=VOCAB_SIZE, show_progress=False)
    core.train([str(ROOT / "LICENSE")], trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=VOCAB_SIZE, num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def serve(folder: str) -> None:
    """Runs each case that standard input names, and prints its microseconds a token."""
    from engine import LLM, SamplingParams

    llm = LLM(folder, device="cpu", max_batch_size=SEQUENCES, prefix_cache=True, draft="none")
    for seed, line in enumerate(sys.stdin):
        count, spread, settings = CASES[line.strip()]
        prompts = [
            [(seed + x * y) % VOCAB_SIZE for x in range(PROMPT_TOKENS)] for y in range(count)
        ]
        lengths = [TOKENS - 37 * row % (spread + 1) for row in range(count)]
        params = [
            SamplingParams(seed=seed, max_tokens=x, ignore_eos=True, **settings) for x in lengths
        ]
        start = time.perf_counter()
        results = llm.generate(prompts, params)
        seconds = time.perf_counter() - start
        texts = [result.outputs[0].text for result in results]
        print(json.dumps([seconds * 1e6 / sum(lengths), texts]), flush=True)
        del results


def start(package: Path, folder: Path) -> "subprocess.Popen[str]":
    """-S leaves out the editable install, which would stand in for any other."""
    path = os.pathsep.join([str(package), sysconfig.get_path("purelib")])
    return subprocess.Popen(
        [sys.executable, "-S", __file__, "--serve", str(folder)],
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def ask(server: "subprocess.Popen[str]", case: str) -> Any:
    assert server.stdin and server.stdout
    print(case, file=server.stdin, flush=True)
    return json.loads(server.stdout.readline() or sys.exit("an engine ended early"))


def built(commit: str) -> Path:
    if not (package := ROOT / "build" / f"bench-{commit}").exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        subprocess.run([*install, package, f"git+file://{ROOT}@{commit}"], check=True)
    return package


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", default="df5b828", metavar="COMMIT", help="%(default)s")
    parser.add_argument("--rounds", type=int, default=7, help="turns each; the median is shown")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve)
    from bench.common import machine, table

    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder))
        with start(ROOT, Path(folder)) as ours, start(built(args.against), Path(folder)) as theirs:
            caption = f"{machine.hardware()}. Microseconds a token at {SEQUENCES} sequences."
            table.begin(caption, "work", "this checkout", args.against, "ratio")
            for case in CASES:
                laps = [(ask(ours, case), ask(theirs, case)) for _ in range(args.rounds)]
                if any(first[1] != second[1] for first, second in laps):
                    sys.exit(f"{case}: the texts differ")
                times = [statistics.median(lap[side][0] for lap in laps) for side in (0, 1)]
                table.line(case, *times, times[0] / times[1])


if __name__ == "__main__":
    main()
