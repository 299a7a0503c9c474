"""The engine beside other programs, under a quota, and after a fork. bench_engine.py has speeds."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import threading

import pytest
import torch

from engine import SamplingParams
from engine.system import cgroups, threads
from tests import exact, native_builds, tiny

SEEDED = SamplingParams(seed=1, max_tokens=9, logprobs=1)


def test_a_phase_ends_without_helpers_that_never_run_and_each_task_is_done_once():
    path = native_builds.build(
        ["-pthread", "tests/system/thread_pool.cpp"], ["csrc/common", "tests/system"], False
    )
    run_phases = ctypes.CDLL(path).run_phases
    assert run_phases(8, 1000, True) == 0
    while not (helped := run_phases(8, 20_000, False)):  # on a busy machine they may all rest
        pass
    assert helped > 0


def test_no_more_threads_run_than_there_are_processors_or_than_the_quota_pays_for(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1000)
    assert threads.start_kernel_threads() <= len(os.sched_getaffinity(0))
    monkeypatch.setattr(cgroups, "cpu_limit", lambda: 0.5)
    monkeypatch.setattr(threads, "_quota", threads._quota.__wrapped__)
    assert threads.start_kernel_threads() == 1


def test_helpers_have_every_processor_where_openmp_ties_the_caller_to_one():
    program = """
import os, torch
from engine.system import threads
threads._processors = lambda: 2
torch.set_num_threads(2)
before = {*os.listdir("/proc/self/task")}
threads.start_kernel_threads()
(helper,) = {*os.listdir("/proc/self/task")} - before
print(len(os.sched_getaffinity(0)), len(os.sched_getaffinity(int(helper))))
"""
    variables = os.environ | {"OMP_PROC_BIND": "true"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert printed.split() == ["1", str(len(os.sched_getaffinity(0)))]


@pytest.mark.parametrize(
    ("family", "in_torch"), [("llama", 1), ("mixtral", 1), ("gemma", 1), ("olmoe", 3)]
)
def test_in_a_step_torch_has_threads_only_for_the_fall_backs_experts(tmp_path, family, in_torch):
    llm, seen = tiny.load(tiny.save(tiny.model(family), tmp_path)), set()
    tiny.after_each_pass(
        llm, lambda _: seen.add((torch.get_num_threads(), threads.usable_threads()))
    )
    with exact.threads(3):
        llm.generate([5], SEEDED)
        assert (seen, torch.get_num_threads()) == ({(in_torch, 3)}, 3)


def in_a_child(work):
    context = multiprocessing.get_context("fork")
    theirs, ours = context.Pipe()
    child = context.Process(target=lambda: theirs.send(work()))
    child.start()
    try:
        assert ours.poll(120), "the child hangs"
        return ours.recv()
    finally:
        child.kill()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_gives_the_same_text_with_threads_of_its_own(target):
    def work():
        total = float(torch.ones(10**6).sum())  # on torch's threads
        return total, llm.generate("Hi" * 40, SEEDED), len(os.listdir("/proc/self/task")) > 2

    with exact.threads(2):
        llm = tiny.load(target)
        expected = work()
        assert in_a_child(work) == expected == work()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_for_another_threads_call(target, plain):
    llm, has_begun = tiny.load(target), threading.Event()
    tiny.after_each_pass(llm, lambda _: has_begun.set())
    long = SamplingParams(max_tokens=500, ignore_eos=True)
    other = threading.Thread(target=llm.generate, args=["Ho", long])
    other.start()
    has_begun.wait()
    assert in_a_child(lambda: llm.generate("Hi", SEEDED)) == plain.generate("Hi", SEEDED)
    other.join()


def test_each_engine_has_its_own_threads_and_says_if_they_cannot_all_run(target, monkeypatch):
    monkeypatch.setattr(threads, "_processors", lambda: 3)
    before, seen = torch.get_num_threads(), []
    with pytest.warns(RuntimeWarning, match="threads is 9, but only 3 can run at once"):
        engines = [tiny.load(target, threads=count) for count in (1, 2, 9)]
    for llm in engines:
        tiny.after_each_pass(llm, lambda _: seen.append(threads.usable_threads()))
        llm.generate("a", SamplingParams(max_tokens=1))
    assert (seen, torch.get_num_threads()) == ([1, 2, 3], before)
