"""One model's tables. The contenders hold the GPU one after another."""

import importlib.util
import random
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from bench.common import table
from bench.gpu import checkpoints, contenders
from bench.gpu.contenders import Generate, Prompts
from engine import LLM
from engine.system.memory import return_unused_memory

OURS, EAGER, DRAFTED, PEER = "Tokenrace", "without graphs", "with a draft", "Transformers"
PARTS = {"linear": "linear", "attend": "attention", "merge": "attention", "sample_rows": "sampler"}


@dataclass
class Race:
    model: str
    home: Path
    sequences: Sequence[int]
    tokens: int  # of each prompt, and of each output
    rounds: int
    _seconds: dict[str, dict[int, float]] = field(default_factory=dict)  # by contender and batch
    _texts: dict[str, list[Prompts]] = field(default_factory=dict)
    _prefills: dict[int, float] = field(default_factory=dict)  # ours, to the first token

    def speeds(self) -> None:
        draft = checkpoints.DRAFTS[self.model]
        with self._load() as llm:
            self._time(OURS, contenders.ours(llm), self.rounds)
            self._time(EAGER, contenders.without_graphs(llm), 1)
            for count in self.sequences:
                self._prefills[count] = self._lap(contenders.ours(llm), count, 1)[0]
            firsts = [self._prompts(count)[0] for count in self.sequences]
            regrouped = contenders.ours(llm)(firsts, self.tokens)
        with self._load(str(self.home / draft)) as llm:
            self._time(DRAFTED, contenders.ours(llm), self.rounds)
            accepted = llm.stats.accepted_tokens / max(1, llm.stats.drafted_tokens)
        if regrouped != [texts[0] for texts in self._texts[OURS]]:
            sys.exit(f"{self.model}, in another batch: a seed's text changed")
        for name, batches in self._texts.items():
            if batches != self._texts[OURS]:
                sys.exit(f"{self.model}, {name}: a seed's text changed")

        self._time(PEER, contenders.with_transformers(self.home / self.model), 1, self.tokens)
        return_unused_memory()
        if importlib.util.find_spec("vllm"):
            self._time(
                "vLLM", contenders.with_vllm(self.home / self.model), self.rounds, self.tokens
            )
            return_unused_memory()
        caption = (
            f"\n{self.model}: generated tokens a second, with the prompts' time. "
            f"The draft is {draft}, and {accepted:.0%} of its tokens were accepted."
        )
        table.begin(caption, "sequences", *self._seconds, f"over {PEER}")
        for count in self.sequences:
            speeds = {name: count * self.tokens / x[count] for name, x in self._seconds.items()}
            table.line(str(count), *speeds.values(), speeds[OURS] / speeds[PEER])

    def steps(self, bandwidth: float) -> None:
        """After all of the timing, since a profiler slows the process's later launches too."""
        caption = (
            f"\n{self.model}: milliseconds in a decode step, and the weights' bytes over that time "
            "as a share of the copy's speed."
        )
        parts = [*dict.fromkeys(PARTS.values()), "other kernels"]
        table.begin(caption, "sequences", "step", *parts, "host", "bandwidth")
        with self._load() as llm:
            for count in self.sequences:
                whole, prefill = (
                    _kernel_seconds(contenders.ours(llm), self._prompts(count), tokens, parts)
                    for tokens in (self.tokens, 1)
                )
                run, kernels = self._seconds[OURS][count], [whole[x] - prefill[x] for x in parts]
                seconds = [
                    decoding := run - self._prefills[count],
                    *kernels,
                    decoding - sum(kernels),
                ]
                share = (
                    checkpoints.bytes_a_step(self.model) * (self.tokens - 1) / decoding / bandwidth
                )
                table.line(
                    str(count), *(1e3 * x / (self.tokens - 1) for x in seconds), f"{share:.0%}"
                )

    def _load(self, draft: str = "none") -> LLM:
        """Named backends run or fail. The prefix cache would spare a repeated prompt's time."""
        folder = self.home / self.model
        return LLM(folder, model_backend="cuda", sampler="cuda", prefix_cache=False, draft=draft)

    def _prompts(self, count: int, turn: int = 0) -> Prompts:
        """No two batches share one, since a draft's lookup remembers all that it has met."""
        rng, size = random.Random(f"{count} {turn}"), checkpoints.SHAPES[self.model]["vocab_size"]
        return [rng.choices(range(size), k=self.tokens) for _ in range(count)]

    def _lap(
        self, generate: Generate, count: int, tokens: int, turn: int = 0
    ) -> tuple[float, Prompts]:
        prompts = self._prompts(count, turn)
        start = time.perf_counter()
        texts = generate(prompts, tokens)
        seconds = time.perf_counter() - start
        if [len(text) for text in texts] != [tokens] * count:
            sys.exit("a contender did not generate all of its tokens")
        return seconds, texts

    def _time(self, name: str, generate: Generate, rounds: int, warm_up: int = 3) -> None:
        """A peer warms up on a whole run, since it may prepare something for each length."""
        self._seconds[name], self._texts[name] = {}, []
        for count in self.sequences:
            self._lap(generate, count, warm_up, rounds + count)
            laps = [self._lap(generate, count, self.tokens, turn) for turn in range(rounds)]
            self._seconds[name][count] = statistics.median(seconds for seconds, _ in laps)
            self._texts[name].append(laps[0][1])


def _kernel_seconds(
    generate: Generate, prompts: Prompts, tokens: int, parts: list[str]
) -> dict[str, float]:
    seconds = dict.fromkeys(parts, 0.0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate(prompts, tokens)
    # The raw events, since the profiler's own tables take seconds to build.
    for event in profile.profiler.kineto_results.events():
        if event.device_type().name == "CUDA":
            seconds[PARTS.get(event.name(), parts[-1])] += event.duration_ns() / 1e9
    return seconds
