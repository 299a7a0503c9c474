"""Random requests, some of which must fail."""

from engine import SamplingParams
from tests import tiny

POISON = 200  # the token whose embedding is NaN
CONTEXT = 160
_HEALTHY = [token for token in range(tiny.VOCAB_SIZE) if token != POISON]
_FORMS = [
    {"regex": "[a-f]{2,30}(, [0-9]+)?"},
    {"choices": ["yes", "no", "not yet"]},
    {"json_schema": {"type": "array", "items": {"type": "boolean"}, "maxItems": 5}},
]


def random_requests(rng, count):
    """Pairs of a prompt and its settings. Many prompts start alike, and many repeat themselves."""
    starts = [rng.choices(_HEALTHY, k=rng.choice([0, 16, 33, 60])) for _ in range(3)]
    return [(_prompt(rng, rng.choice(starts)), _params(rng)) for _ in range(count)]


def _prompt(rng, start):
    own = rng.choices(_HEALTHY, k=rng.randint(1, 12)) * rng.choice([1, 1, 3])
    odd = rng.random()
    if odd < 0.05:
        own.insert(rng.randrange(len(own)), POISON)
    elif odd < 0.08:
        own.append(rng.choice([-1, tiny.VOCAB_SIZE, 1057103872]))
    elif odd < 0.11:
        own = rng.choices(_HEALTHY, k=CONTEXT - len(start) + rng.randint(-3, 1))
    elif odd < 0.2:
        return "".join(rng.choices("ab é😀\n", k=len(own) - 1))
    return start + own


def _params(rng):
    def ids(most):
        return rng.choices(range(tiny.VOCAB_SIZE), k=rng.randint(1, most))

    options = [
        (0.6, {"temperature": rng.choice([0, 1e-6, 0.5, 0.8, 1.5, 100])}),
        (0.3, {"top_k": rng.choice([1, 5, 50, 2**31])}),
        (0.3, {"top_p": rng.choice([0, 0.5, 0.95, 0.9999999])}),
        (0.2, {"min_p": rng.choice([0.01, 0.3, 1])}),
        (0.25, {"repetition_penalty": rng.choice([0.7, 1.3])}),
        (0.15, {"frequency_penalty": rng.uniform(-1, 2)}),
        (0.15, {"presence_penalty": rng.uniform(-1, 2)}),
        (0.15, {"logit_bias": {token: rng.choice([-100, 2, 6]) for token in ids(5)}}),
        (0.15, {"allowed_token_ids": ids(8)}),
        (0.6, {"banned_token_ids": [POISON, *ids(40)]}),
        (0.1, {"n": rng.randint(2, 4)}),
        (0.15, {"min_tokens": rng.randint(1, 20)}),
        (0.15, {"stop": rng.choices(["a", "b ", "é", "<turn>", "\n\n"], k=2)}),
        (0.15, {"stop_token_ids": ids(4)}),
        (0.5, {"ignore_eos": True}),
        (0.15, {"logprobs": rng.choice([0, 3])}),
        (0.1, {"prompt_logprobs": rng.choice([0, 2])}),
        (0.1, {"prompt_logprobs_start": rng.randint(-20, 40)}),
        (0.1, {"bad_words": rng.choices(["a", "ab", "é", "b b"], k=2)}),
        (0.08, rng.choice(_FORMS)),
    ]
    settings = {"seed": rng.getrandbits(53), "max_tokens": rng.choice([0, 1, 8, 30, 50, 64, None])}
    for chance, option in options:
        settings |= option if rng.random() < chance else {}
    if rng.random() < 0.1:
        labels = rng.sample(["a", "ab", "é", "a label of more than one block"], rng.randint(2, 4))
        changes = {"labels": labels, "prompt_logprobs": None}
        return SamplingParams(**settings).overridden(changes)
    return SamplingParams(**settings)
