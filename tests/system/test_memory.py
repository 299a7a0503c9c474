"""Memory follows the batch, and what cannot fit is refused before it runs."""

import gc
import math
import resource
import tracemalloc
from dataclasses import replace

import pytest

from engine import SamplingParams
from engine.options import seeds
from engine.scheduling.sequence import Sequence
from engine.system import cgroups, memory
from tests import tiny

LONG = [3 + place * place % 250 for place in range(1000)]
SHORT = SamplingParams(seed=1, max_tokens=3, ignore_eos=True)
GIB = 2**30


def peak_bytes(work):
    """Of Python's own objects."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_sample_holds_the_prompt_only_while_it_runs_and_the_prompt_is_hashed_once(
    target, monkeypatch
):
    llm, hashed, digest = tiny.load(target, max_batch_size=4), [], seeds._digest
    monkeypatch.setattr(seeds, "_digest", lambda text: hashed.append(len(text)) or digest(text))
    few, many = (
        peak_bytes(lambda n=n: llm.generate([LONG], replace(SHORT, n=n))) for n in (8, 208)
    )
    assert (many - few) / 200 < 1000  # a copy of the prompt takes 8,000
    assert len(hashed) == 2


def test_ngram_takes_about_the_memory_of_no_draft(target):
    engines = tiny.load(target), tiny.load(target, draft="ngram", draft_tokens=2)
    plain, drafted = (
        peak_bytes(lambda x=x: x.generate([LONG], replace(SHORT, n=32))) for x in engines
    )
    assert drafted < 1.5 * plain


def test_rows_that_wait_behind_a_slow_one_keep_only_their_outputs(target):
    llm, passes, alive = tiny.load(target, max_batch_size=2), [], []

    def count(_):
        passes.append(None)
        if len(passes) == 99:
            gc.collect()
            alive.extend(
                x for x in gc.get_objects() if type(x) is Sequence and x.prompt_ids == [6, 6]
            )

    tiny.after_each_pass(llm, count)
    llm.generate([[5], *[[6, 6]] * 40], [replace(SHORT, max_tokens=100), *[SHORT] * 40])
    assert 0 < len(alive) <= 3


@pytest.fixture
def small(target, monkeypatch):
    """With 10 MiB for results: the logprobs of all tokens at 100 positions."""
    monkeypatch.setattr("engine.runtime.config.host_memory", lambda: 0)
    monkeypatch.setattr("engine.runtime.config.LEAST_RESULT_BYTES", 10 << 20)
    return tiny.load(target)


@pytest.mark.parametrize(
    "settings",
    [
        {"logprobs": 10**6, "max_tokens": 200},
        {"logprobs": 10**6, "max_tokens": None},
        {"prompt_logprobs": 10**6},
        {"n": 60_000},
    ],
    ids=str,
)
def test_results_that_would_not_fit_are_refused_before_they_run(small, settings):
    bad, good = small.generate([LONG[:200], [5]], [replace(SHORT, **settings), SHORT])
    assert (bad.refused, "there is memory for 10;" in bad.error, good.error) == (True, True, None)
    assert small.stats.generated_tokens == 3


def test_results_that_fit_one_by_one_run_in_turn_or_are_refused_if_all_are_kept(small):
    params = replace(SHORT, logprobs=10**6, max_tokens=60)
    assert [result.refused for result in small.generate([[5], [6]], params)] == [False, True]
    engine, calls = small._engine, tiny.embedded(small)
    requests = (engine.requests.build([token], params) for token in (5, 6))
    assert [result.error for result in engine.results(requests)] == [None, None]
    assert max(map(len, calls)) == 1


def test_a_results_bytes_are_not_underestimated(plain):
    params = replace(SHORT, logprobs=50, max_tokens=100)
    used = peak_bytes(lambda: plain.generate([5], params))
    assert used < plain._engine.requests.build([5], params).limit.result_bytes < 4 * used


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/", {"memory.max": "max", "cpu.max": "max 100000"}, (math.inf, math.inf)),
        (
            "0::/slurm/job/step",
            {
                "slurm/job/memory.max": GIB,
                "slurm/job/step/memory.max": "max",
                "slurm/cpu.max": "150000 100000",
            },
            (GIB, 1.5),
        ),
        (
            "4:memory:/slurm/job\n2:cpu,cpuacct:/docker/elsewhere",
            {
                "memory/slurm/job/memory.limit_in_bytes": GIB,
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "cpu/cpu.cfs_quota_us": 200000,
                "cpu/cpu.cfs_period_us": 100000,
            },
            (GIB, 2),
        ),
        (
            "1:cpu:/",
            {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000},
            (math.inf, math.inf),
        ),
    ],
    ids=["none", "nested v2", "v1", "v1 with none"],
)
def test_a_control_groups_limits_are_found(tmp_path, monkeypatch, membership, files, limits):
    for name, value in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(cgroups, "MOUNTS", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    assert (cgroups.memory_limit(), cgroups.cpu_limit()) == limits
    assert memory.host_memory() < limits[0]


@pytest.mark.parametrize(
    ("kind", "counter"), [(resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")]
)
def test_the_default_cache_fits_a_ulimit(folder, plain, kind, counter):
    tiny.edit_config(folder, max_position_embeddings=10**7)
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (memory._in_use(counter) + GIB, before[1]))
    try:
        assert tiny.load(folder).generate([5], SHORT) == plain.generate([5], SHORT)
    finally:
        resource.setrlimit(kind, before)
