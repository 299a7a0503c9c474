"""Our options, from the names that lm-evaluation-harness and its tasks use."""

from collections.abc import Mapping
from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs

from engine.errors import InputError
from engine.options.call import Call
from engine.options.chat import ChatOptions
from engine.options.config_file import checked, read_config
from engine.options.declare import by_name, unknown_option
from engine.options.engine import EngineOptions
from engine.options.presets import locate
from engine.options.sampling import MODEL_DEFAULTS, TRANSFORMERS_TOP_K, SamplingParams

_ENGINE_NAMES = {
    "pretrained": "model",
    "max_length": "max_model_len",
    "chat_template_args": "chat_template_kwargs",
}
_CHAT_OPTIONS = ("chat_template", "chat_template_kwargs", "tools")  # the harness decides the rest
_SAMPLING_NAMES = {"until": "stop", "max_gen_toks": "max_tokens", "min_new_tokens": "min_tokens"}


def read_options(arguments: Mapping[str, Any]) -> tuple[EngineOptions, ChatOptions]:
    """A config gives no sampling options: each task says how it samples."""
    given = dict(arguments)
    given.pop("batch_size", None)  # the engine fills its own batch, up to max_batch_size
    given.pop("trust_remote_code", None)  # meant for datasets: a model's code never runs
    config, thinks = given.pop("config", None), given.pop("enable_thinking", None)
    declared = by_name(Call.groups().values())
    values = read_config(locate(str(config)), declared, []) if config else {}
    own = _renamed(
        given, _ENGINE_NAMES, [*EngineOptions.declared(), *_CHAT_OPTIONS], "--model_args"
    )
    for name in ("quantize", "draft", "draft_quantize"):
        if name in own and own[name] is None:  # as the harness reads the word
            own[name] = "none"
    if isinstance(own.get("revision"), int):  # and as it reads a commit of digits alone
        own["revision"] = str(own["revision"])
    values |= {name: checked(declared[name], value, []) for name, value in own.items()}
    options = EngineOptions.pick(values)
    if options.model is None:
        raise InputError("no model is set; give --model_args pretrained=MODEL, or config=FILE")
    chat = ChatOptions(**{name: values[name] for name in _CHAT_OPTIONS if name in values})
    if thinks is not None:
        chat = chat.overridden({"chat_template_kwargs": {"enable_thinking": thinks}})
    return options, chat


def sampling_params(
    arguments: dict[str, Any], generation: Mapping[str, Any], end: str | None, seed: int
) -> SamplingParams:
    """As for `hf`, each setting that the task lacks comes from the generation config."""
    given: dict[str, Any] = {"top_k": TRANSFORMERS_TOP_K} | {
        n: v for n in MODEL_DEFAULTS if (v := generation.get(n)) is not None
    }
    given |= {"temperature": 0} | normalize_gen_kwargs(arguments)
    if given.pop("do_sample") and not given["temperature"]:
        raise InputError("the task sets do_sample, which needs a temperature above 0")
    if given.pop("num_beams", 1) != 1:
        raise InputError("the task asks for beam search, which Tokenrace does not do")
    given["until"] = [stop for stop in (*given["until"], end) if stop]
    unreported = ("n", "logprobs", "prompt_logprobs")  # the harness takes one text
    known = [name for name in SamplingParams.declared() if name not in unreported]
    own = _renamed(given, _SAMPLING_NAMES, known, "the task's generation_kwargs")
    return SamplingParams.pick({"seed": seed} | own)


def _renamed(
    given: dict[str, Any], names: dict[str, str], known: list[str], source: str
) -> dict[str, Any]:
    values = {names.get(name, name): value for name, value in given.items()}
    for name in values.keys() - known:
        raise InputError(f"{source}: {unknown_option(name, [*known, *names])}")
    return values
