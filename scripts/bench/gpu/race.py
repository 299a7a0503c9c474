"""One model's tables. The contenders hold the GPU one after another."""

import importlib.util
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from bench.common import table
from bench.gpu import checkpoints, contenders
from bench.gpu.contenders import Generate, Prompts
from engine import LLM
from engine.system.memory import return_unused_memory

OURS, EAGER, DRAFTED = "Tokenrace", "without graphs", "with a draft"
KERNELS = {
    "linear": "linear",
    "attend": "attention",
    "merge": "attention",
    "sample_rows": "sampler",
}


@dataclass
class Race:
    model: str
    home: Path
    sequences: Sequence[int]
    tokens: int  # of each prompt, and of each output
    rounds: int
    speeds: dict[str, list[float]] = field(default_factory=dict)
    texts: dict[str, list[Prompts]] = field(default_factory=dict)

    def run(self, bandwidth: float) -> None:
        folder = checkpoints.write(self.model, self.home)
        draft = checkpoints.write(checkpoints.DRAFTS[self.model], self.home)
        with self._load(folder) as llm:
            self._time(OURS, contenders.ours(llm), self.rounds)
            self._time(EAGER, contenders.without_graphs(llm), 1)
            steps = [self._step(contenders.ours(llm), count) for count in self.sequences]
        with self._load(folder, draft=str(draft)) as llm:
            self._time(DRAFTED, contenders.ours(llm), self.rounds)
            accepted = llm.stats.accepted_tokens / max(1, llm.stats.drafted_tokens)
        self._check_texts()
        self._time("Transformers", contenders.with_transformers(folder), 1)
        return_unused_memory()
        if importlib.util.find_spec("vllm"):
            self._time("vLLM", contenders.with_vllm(folder), self.rounds)
            return_unused_memory()

        caption = (
            f"\n{self.model}: generated tokens a second, with the prompts' time. "
            f"The draft is {draft.name}, and {accepted:.0%} of its tokens were accepted."
        )
        table.begin(caption, "sequences", *self.speeds, "over Transformers")
        for at, count in enumerate(self.sequences):
            speeds = {name: each[at] for name, each in self.speeds.items()}
            table.line(str(count), *speeds.values(), speeds[OURS] / speeds["Transformers"])
        caption = (
            f"\n{self.model}: milliseconds in a decode step, and the weights' bytes over that time "
            "as a share of the copy's speed."
        )
        table.begin(caption, "sequences", *steps[0], "bandwidth")
        for count, step in zip(self.sequences, steps, strict=True):
            share = checkpoints.bytes_a_step(self.model) / step["step"] * 1e3 / bandwidth
            table.line(str(count), *step.values(), f"{share:.0%}")

    def _load(self, folder: Path, **options: str) -> LLM:
        """Named backends run or fail. The prefix cache would spare a repeated prompt's time."""
        return LLM(folder, model_backend="cuda", sampler="cuda", prefix_cache=False, **options)

    def _prompts(self, count: int, turn: int = 0) -> Prompts:
        rng, size = random.Random(turn), checkpoints.SHAPES[self.model]["vocab_size"]
        return [rng.choices(range(size), k=self.tokens) for _ in range(count)]

    def _timed(self, generate: Generate, prompts: Prompts, tokens: int) -> tuple[float, Prompts]:
        start = time.perf_counter()
        texts = generate(prompts, tokens)
        seconds = time.perf_counter() - start
        if [len(text) for text in texts] != [tokens] * len(prompts):
            sys.exit("a contender did not generate all of its tokens")
        return seconds, texts

    def _time(self, name: str, generate: Generate, rounds: int) -> None:
        self.speeds[name], self.texts[name] = [], []
        for count in self.sequences:
            generate(self._prompts(count, -rounds - count), 3)
            laps = [
                self._timed(generate, self._prompts(count, x), self.tokens) for x in range(rounds)
            ]
            self.speeds[name].append(count * self.tokens / statistics.median(x for x, _ in laps))
            self.texts[name].append(laps[0][1])

    def _check_texts(self) -> None:
        """A smaller batch's prompts are the first of a larger one's."""
        most = max(self.texts[OURS], key=len)
        for name in (OURS, EAGER, DRAFTED):
            if any(texts != most[: len(texts)] for texts in self.texts[name]):
                sys.exit(f"{self.model}, {name}: a seed's text changed")

    def _step(self, generate: Generate, count: int) -> dict[str, float]:
        """A whole run less one that only prefills, by the clock and then by kernel."""
        prompts, lengths = self._prompts(count), {1: -1, self.tokens: 1}
        seconds = Counter[str]()
        for tokens, sign in lengths.items():
            seconds.update({"step": sign * self._timed(generate, prompts, tokens)[0]})
            seconds.update(
                {x: sign * y for x, y in _kernel_seconds(generate, prompts, tokens).items()}
            )
        seconds["host"] = 2 * seconds["step"] - seconds.total()
        return {name: 1e3 * each / (self.tokens - 1) for name, each in seconds.items()}


def _kernel_seconds(generate: Generate, prompts: Prompts, tokens: int) -> dict[str, float]:
    seconds = dict.fromkeys([*KERNELS.values(), "other kernels"], 0.0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate(prompts, tokens)
    # The raw events, since the profiler's own tables take seconds to build.
    for event in profile.profiler.kineto_results.events():
        if event.device_type().name == "CUDA":
            seconds[KERNELS.get(event.name(), "other kernels")] += event.duration_ns() / 1e9
    return seconds
