import math
import pickle

import numpy
import pytest

from engine import SamplingParams

NUMBERS = ["temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty"]
NUMBERS += ["presence_penalty", "top_k", "seed", "n", "max_tokens", "min_tokens", "logprobs"]


@pytest.mark.parametrize("name", NUMBERS)
@pytest.mark.parametrize(
    "value", [math.nan, math.inf, -math.inf, True, "1", [1], -(10**400)], ids=lambda v: str(v)[:6]
)
def test_a_number_must_be_a_finite_number(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -0.1),
        ("temperature", None),
        ("temperature", 10**400),
        ("temperature", numpy.float32("inf")),
        ("presence_penalty", numpy.float16("-inf")),
        ("top_k", -2),
        ("top_k", 1.5),
        ("top_p", 1.01),
        ("min_p", -0.01),
        ("repetition_penalty", 0),
        ("frequency_penalty", 1e7),
        ("seed", 2**64),
        ("seed", -1),
        ("seed", 1e19),
        ("n", 0),
        ("max_tokens", -1),
        ("prompt_logprobs", -1),
        ("logit_bias", {1: 1e39}),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {"the": 1}),
        ("logit_bias", [1]),
        ("allowed_token_ids", []),
        ("allowed_token_ids", [-1]),
        ("allowed_token_ids", [None]),
        ("banned_token_ids", [True]),
        ("stop_token_ids", "12"),
        ("stop", [""]),
        ("stop", ""),
        ("stop", [1]),
        ("ignore_eos", "false"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        SamplingParams(**{name: value})


def test_other_spellings_give_the_same_settings():
    spelled = SamplingParams(
        stop="end",
        top_k=numpy.int64(5),
        top_p=numpy.float32(0.5),
        temperature=numpy.float16(1),
        max_tokens=7.0,
        logit_bias={"3": 1},
        banned_token_ids=numpy.array([1, 2]),
        stop_token_ids=None,
    )
    assert spelled == SamplingParams(
        stop=["end"], top_k=5, top_p=0.5, max_tokens=7, logit_bias={3: 1.0}, banned_token_ids=[1, 2]
    )
    assert pickle.loads(pickle.dumps(spelled)) == spelled
