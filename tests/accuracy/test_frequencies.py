"""The command's three-token continuations, against probabilities that Transformers lists.

Every preset is run with every kind of draft. The same judge must reject what is known to be biased.
"""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml
from scipy import stats

from engine.sampling import cpu
from tests import command, tiny

PRESETS = sorted((Path(__file__).parents[2] / "configs").iterdir())
SAMPLED = [path for path in PRESETS if yaml.safe_load(path.read_text()).get("temperature", 1)]
DRAFTS = ["none", "model", "self", "ngram"]
VOCAB_SIZE = 80  # so that top_k 50 cuts
PROMPT = [*range(3, 30), 7, 8]  # it fills a cache block, and its end gives ngram a match
SAMPLES = 2000
LEAST_EXPECTED = 10  # in a bin
ALARM = 1e-5  # the chance that a sound run is rejected

# In the order of docs/sampling.md.
PROCESSORS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def network():
    return tiny.model(vocab_size=VOCAB_SIZE, initializer_range=0.4, eos_token_id=None)


@functools.cache
@torch.no_grad()
def every_prefix():
    """For outputs of 0, 1 and 2 tokens: all such texts, and the logits after each."""
    model, ids, levels = network(), torch.tensor([PROMPT]), []
    for _ in range(3):
        levels.append((ids, model(ids, logits_to_keep=1, use_cache=False).logits[:, 0]))
        following = torch.arange(VOCAB_SIZE).repeat(len(ids))[:, None]
        ids = torch.cat([ids.repeat_interleave(VOCAB_SIZE, 0), following], dim=1)
    return levels


@functools.cache
def probabilities(preset):
    """[V, V, V]"""
    settings = yaml.safe_load(preset.read_text())
    assert settings.keys() <= PROCESSORS.keys()
    if settings.get("temperature") == 0:
        settings["top_k"] = 1
    joint = torch.ones(1, dtype=torch.float64)
    for ids, logits in every_prefix():
        for name, processor in PROCESSORS.items():
            if settings.get(name):
                logits = processor(settings[name])(ids, logits)
        joint = (joint[:, None] * logits.double().softmax(1)).flatten()
    return joint.view([VOCAB_SIZE] * 3).numpy()


def p_value(counts, chances):
    """Of a chi-square test. Rare outcomes share a bin with those of about their probability."""
    order = np.argsort(chances, axis=None)
    seen, expected = counts.flatten()[order], chances.flatten()[order] * counts.sum()
    if seen[expected == 0].any():
        return 0
    bins, number, filled = np.zeros(len(order), int), 0, 0
    for index in np.flatnonzero(expected):
        if filled >= LEAST_EXPECTED:
            number, filled = number + 1, 0
        bins[index], filled = number, filled + expected[index]
    return (
        stats.chisquare(np.bincount(bins, seen), np.bincount(bins, expected)).pvalue
        if number
        else 1
    )


def matches(texts, preset):
    """Whole continuations are tested, and each position alone, which finds a small bias sooner."""
    counts, chances = np.zeros([VOCAB_SIZE] * 3), probabilities(preset)
    np.add.at(counts, tuple(np.array(texts).T), 1)
    views = [(), (1, 2), (0, 2), (0, 1)]
    return min(p_value(counts.sum(axes), chances.sum(axes)) for axes in views) > ALARM / len(views)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accuracy")
    tiny.save(network(), folder / "target")
    tiny.save(tiny.blurred(network(), 0.04), folder / "model")
    (folder / "prompt.jsonl").write_text(json.dumps({"prompt_token_ids": PROMPT}))
    return folder


@pytest.fixture
def generate(capfd, folder):
    def texts(preset, draft, *flags):
        run = command.run(
            capfd,
            *("--model", folder / "target", "--config", preset, "--input", folder / "prompt.jsonl"),
            *("--draft", folder / draft if draft == "model" else draft, "--draft-tokens", 3),
            *("--max-tokens", 4),  # a text's last token is never drafted
            *("--n", SAMPLES if preset in SAMPLED else 10, "--max-batch-size", 256),
            *("--seed", DRAFTS.index(draft), *flags),  # one seed would give all drafts one sample
        )
        assert (run.status, "drafted tokens" in run.err) == (0, draft != "none")
        return [output["token_ids"][:3] for output in run.records[0]["outputs"]]

    return texts


def named(value):
    return getattr(value, "stem", None)


def case(*values, is_usual):
    return pytest.param(*values, marks=() if is_usual else pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("preset", "draft"),
    [
        case(preset, draft, is_usual=draft == DRAFTS[number % len(DRAFTS)])
        for number, preset in enumerate(PRESETS)
        for draft in DRAFTS
    ],
    ids=named,
)
def test_continuations_come_as_often_as_transformers_says(generate, preset, draft):
    assert matches(generate(preset, draft), preset)


@pytest.mark.parametrize("preset", [case(x, is_usual=x == SAMPLED[0]) for x in SAMPLED], ids=named)
def test_lossy_verification_is_rejected(generate, preset):
    assert not matches(generate(preset, "model", "--verify", "candidates"), preset)


def too_cold(logits, positions):
    return logits * 1.2, positions


def fond_of_even_ids(logits, positions):
    return logits + 0.4 * (torch.arange(logits.shape[1]) % 2 == 0), positions


def with_one_noise_for_all_positions(logits, positions):
    return logits, torch.zeros_like(positions)


@pytest.mark.parametrize("bias", [too_cold, fond_of_even_ids, with_one_noise_for_all_positions])
def test_a_biased_sampler_is_rejected(generate, monkeypatch, bias):
    sound = cpu.sample_rows

    def biased(logits, batch, positions, bitmask, out):
        logits, positions = bias(logits, positions)
        sound(logits, batch, positions, bitmask, out)

    monkeypatch.setattr(cpu, "sample_rows", biased)
    (preset,) = (path for path in PRESETS if path.stem == "full_distribution")
    assert not matches(generate(preset, "none"), preset)
