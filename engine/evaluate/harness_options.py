"""Our options, from the names that lm-evaluation-harness and its tasks use."""

from collections.abc import Mapping
from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs

from engine.errors import InputError
from engine.options.call import Call
from engine.options.config_file import read_config
from engine.options.declare import Options, by_name, unknown_option
from engine.options.engine import EngineOptions
from engine.options.presets import locate
from engine.options.sampling import SamplingParams

_ENGINE_NAMES = {"pretrained": "model", "max_length": "max_model_len"}
_SAMPLING_NAMES = {"until": "stop", "max_gen_toks": "max_tokens", "min_new_tokens": "min_tokens"}


def engine_options(arguments: Mapping[str, Any]) -> EngineOptions:
    """A config gives only the engine's options: each task says how it samples."""
    given = dict(arguments)
    given.pop("batch_size", None)  # the engine fills its own batch, up to max_batch_size
    given.pop("trust_remote_code", None)  # meant for datasets: a model's code never runs
    config = given.pop("config", None)
    values = read_config(locate(str(config)), by_name(Call.groups().values()), []) if config else {}
    own = _renamed(given, _ENGINE_NAMES, EngineOptions, "--model_args")
    for name in ("quantize", "draft_quantize"):
        if name in own and own[name] is None:  # as the harness reads the word
            own[name] = "none"
    options = EngineOptions.pick(values | own)
    if options.model is None:
        raise InputError("no model is set; give --model_args pretrained=MODEL, or config=FILE")
    return options


def sampling_params(arguments: dict[str, Any], end: str | None, seed: int) -> SamplingParams:
    given = dict(normalize_gen_kwargs(arguments))
    if not given.pop("do_sample"):
        given["temperature"] = 0
    if given.pop("num_beams", 1) != 1:
        raise InputError("the task asks for beam search, which Tokenrace does not do")
    given["until"] = [stop for stop in (*given["until"], end) if stop]
    own = _renamed(given, _SAMPLING_NAMES, SamplingParams, "the task's generation_kwargs")
    return SamplingParams.pick({"seed": seed} | own)


def _renamed(
    given: dict[str, Any], names: dict[str, str], group: type[Options], source: str
) -> dict[str, Any]:
    known = by_name([group])
    values = {names.get(name, name): value for name, value in given.items()}
    for name in values.keys() - known.keys():
        raise InputError(f"{source}: {unknown_option(name, [*known, *names])}")
    return values
