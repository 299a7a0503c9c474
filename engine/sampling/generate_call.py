"""What a call of Transformers' `generate` asks of its decoding loop."""

import inspect
from typing import Any

import transformers
from transformers import LogitsProcessorList, StoppingCriteriaList

from engine.errors import InputError
from engine.options.sampling import MODEL_DEFAULTS, TRANSFORMERS_TOP_K, SamplingParams

# The sampler does the work of these. Normalizing changes no draw.
_REPLACED = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.LogitNormalization,
)
_OTHER_LOOPS = ("penalty_alpha", "dola_layers", "force_words_ids", "prompt_lookup_num_tokens")
# These come after the temperature, and so inside the sampler. Each has its value for "off".
_LATE_FILTERS = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


class GenerateCall:
    """`generate` hands a custom loop no streamer, and does not say which settings were given.
    Only its own frame has them."""

    def __init__(self, model: Any, config: Any) -> None:
        self.model, self.config = model, config
        frame = inspect.currentframe()
        while frame and not (frame.f_code.co_name == "generate" and "streamer" in frame.f_locals):
            frame = frame.f_back
        if frame is None:
            raise InputError("the sampler must be called by generate, as its custom_generate")
        self._locals = dict(frame.f_locals)
        # It has overwritten its generation_config by now, but its decorator has the one passed.
        outer = frame.f_back.f_locals.get("kwargs", {}) if frame.f_back else {}
        passed = vars(outer["generation_config"]) if outer.get("generation_config") else {}
        given = {name: value for name, value in passed.items() if value is not None}
        self._given = given | self._locals["kwargs"]
        self.streamer = self._locals["streamer"]

    def check(self) -> None:
        config = self.config
        if self.model.config.is_encoder_decoder:
            raise InputError("the model must be decoder-only, and this is an encoder-decoder")
        if config.num_beams > 1:
            raise InputError(
                f"num_beams must be 1, not {config.num_beams}: the sampler has no beams"
            )
        unset: dict[str, object] = dict.fromkeys((*_OTHER_LOOPS, "watermarking_config"))
        unset |= _LATE_FILTERS if config.do_sample else {}
        unset |= dict.fromkeys(_OUTPUTS if config.return_dict_in_generate else ())
        refused = [
            name for name, off in unset.items() if (getattr(config, name, off) or off) != off
        ]
        refused += [name for name in ("assistant_model", "synced_gpus") if self._locals[name]]
        if refused:
            raise InputError(f"{refused[0]} needs one of Transformers' own loops, not this sampler")

    def completed(self, params: SamplingParams) -> SamplingParams:
        """With what `params` leaves unset from the call, or else the model's generation config."""
        given = self._given
        found = {name: getattr(self.config, name) for name in MODEL_DEFAULTS}
        if found["top_k"] == TRANSFORMERS_TOP_K:
            found["top_k"] = given.get("top_k", self.model.generation_config.top_k)
        if given.get("do_sample") is False:
            found["temperature"] = 0
        taken = params.taken_from({n: value for n, value in found.items() if value is not None})
        if given.get("repetition_penalty") and not params.is_set("repetition_penalty"):
            taken["repetition_penalty"] = given["repetition_penalty"]
        return params.overridden(taken)

    def processors(self, prepared: Any) -> Any:
        """All that the sampler does not replace, and any that the caller made."""
        own = self._locals["logits_processor"]
        return LogitsProcessorList(x for x in prepared if x in own or not isinstance(x, _REPLACED))

    def criteria(self, prepared: Any, params: SamplingParams) -> Any:
        dropped: tuple[type, ...] = (transformers.EosTokenCriteria,) * params.ignore_eos
        has_no_length = self._locals["has_default_max_length"] and not self.config.max_new_tokens
        if has_no_length and params.is_set("max_tokens"):  # it replaces Transformers' default of 20
            if self.config.cache_implementation not in (None, "dynamic"):
                raise InputError("cache_implementation needs max_new_tokens, to size the cache")
            dropped += (transformers.MaxLengthCriteria,)
        own = self._locals["stopping_criteria"]
        return StoppingCriteriaList(x for x in prepared if x in own or not isinstance(x, dropped))
