"""The short form of scripts/soak, and proof that each of its checks can fail."""

import random
import sys

import pytest
import torch

from engine.modeling import forward_batch
from engine.modeling.backends.cpu.program import Program
from engine.sampling import gate
from engine.scheduling import block_manager
from engine.system import native
from tests.soak import fuzz, fuzz_kernels, fuzz_sampler, rounds


def test_a_short_soak_meets_every_kind_of_trouble_and_keeps_every_promise(tmp_path):
    counts = rounds.soak(tmp_path, seed=0, tokens=8000)
    del counts[rounds.GROWTH]
    assert len(counts) == 16 and all(counts.values()), counts


def open_gate(patch):
    patch.setattr(gate, "passes", lambda ids, status, size: status == 0)
    patch.setattr(forward_batch, "first_illegal", lambda ids, size: None)
    patch.setattr(gate.SampledTokens, "token", lambda draws, row: draws._read_ids()[row] % 259)


def wrong_redraw(patch):
    patch.setattr(gate.SampledTokens, "_draw_again", lambda draws, row: (0, 5))


def lost_block(patch):
    def leaky(manager, sequence, release=block_manager.BlockManager.release):
        release(manager, sequence)
        del manager.pool._free[:1]

    patch.setattr(block_manager.BlockManager, "release", leaky)


def leak(patch):
    kept, play = [], rounds.Rig.round
    patch.setattr(rounds.Rig, "round", lambda *each: (play(*each), kept.append(b"x" * 40_000_000)))


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (open_gate, "an embedding saw"),
        (wrong_redraw, "changed"),
        (lost_block, "a block was lost"),
        (leak, "the memory grew"),
    ],
)
def test_the_soak_finds_a_fault_that_is_put_in(tmp_path, monkeypatch, fault, complaint):
    fault(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        rounds.soak(tmp_path, seed=0, tokens=1000, setups=rounds.SETUPS[:1])


def test_a_short_fuzz_of_the_installed_kernels_is_clean(monkeypatch):
    monkeypatch.setattr(Program, "may_use_vnni", True)  # the fuzzer changes it
    rng = random.Random(0)
    torch.manual_seed(0)
    counts = fuzz_sampler.fuzz(rng, 20_000) | fuzz_kernels.fuzz(rng, 60)
    assert counts["shapes of attention"] and len(counts) > 8, counts


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="preloads ASan's runtime")
def test_a_short_fuzz_is_clean_and_then_asan_sees_a_read_one_logit_too_far():
    run = fuzz.run(native.supported_instruction_sets()[-1], 0, 50_000, 60, "overrun")
    assert "sampler rows" in run.stdout and "shapes of attention" in run.stdout, run.stderr[-3000:]
    assert "heap-buffer-overflow" in run.stderr
