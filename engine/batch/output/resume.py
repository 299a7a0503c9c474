"""Which settings a job stores, and whether a later run's may continue it."""

import json
import os
import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from typing import Any

from engine.batch.input.columns import CHAT_SETTINGS
from engine.batch.input.rows import RowReader
from engine.batch.output.records import RESULT_COPIES, Outline
from engine.batch.output.state import JobState, companions
from engine.batch.row import InputRow
from engine.errors import InputError, restated
from engine.modeling.precision import dtype_name
from engine.options.call import Call
from engine.options.declare import by_name
from engine.options.input import InputOptions
from engine.options.sampling import MODEL_DEFAULTS, SamplingParams
from engine.runtime.config import LOSSY_DRAFT_TOKENS, EngineConfig
from engine.system.streams import is_stream

_CHANGE_LOSSY_TEXT = ("verify", "draft", "draft_tokens", "draft_quantize", "candidate_window")
# If they are unset.
_KEPT_FROM_THE_FIRST_RUN = ("dtype", "chat_date", "row_settings", "separate_reasoning")
_CHANGED_SINCE_VERSION_1 = (*MODEL_DEFAULTS, "max_tokens")
# What each is to a job that began before there was such an option.
_ADDED_OPTIONS = {
    "bad_words": (),
    "include_stop_str_in_output": False,
    "prompt_logprobs_start": 0,
    "separate_reasoning": False,
    "thinking_budget": None,
    "labels": None,
}
_UNSET = "auto"  # how the state writes a max_tokens that was not given


def resumed(call: Call) -> tuple[Call, Collection[str]]:
    """The call, with what it leaves to a default as the job in its output has that, and the
    columns that are data to that job, whatever their names."""
    if (earlier := _job_in(call)) is None:
        return call, ()
    declared = by_name(Call.groups().values())
    values = {name: value for group in call for name, value in vars(group).items()}
    unset = [name for name in _KEPT_FROM_THE_FIRST_RUN if values[name] == declared[name].default]
    stored = _ADDED_OPTIONS | earlier.settings
    newer = [name for name in _ADDED_OPTIONS if name not in earlier.settings]
    data_columns = [*earlier.settings.get("data_columns", newer)]
    if earlier.first_version == 1:  # no column was a chat's setting then, or made a row a chat
        unset += [name for name in _CHANGED_SINCE_VERSION_1 if not call.sampling.is_set(name)]
        unset += ["chat"] * (values["chat"] is None and earlier.settings.get("chat") is False)
        data_columns += CHAT_SETTINGS if call.input.template or call.input.prompt_column else ()
    kept = {name: stored[name] for name in unset if name in stored}
    return Call.pick(values | kept), data_columns


def _job_in(call: Call) -> JobState | None:
    output = Path(call.command.output)
    if not (call.job.overwrite or is_stream(call.command.output)):
        with suppress(OSError, InputError):  # these are reported once the results are locked
            if output.stat().st_size:
                return JobState.read(companions(output.resolve())[0])
    return None


class Settings:
    """Those of this run: all that may change a record, but for rounding."""

    def __init__(self, call: Call, config: EngineConfig, rows: RowReader) -> None:
        self._call, self._config, self._rows = call, config, rows
        self.context = config.context
        self._capacity = config.request_builder(RESULT_COPIES).capacity

    def stored(self) -> dict[str, Any]:
        """With what each default means for this model, on this day and on this device."""
        (command, options, job, engine, sampling), target = self._call, self._config.target
        settings = asdict(sampling) | sampling.taken_from(target.sampling_defaults)
        settings |= asdict(options) | asdict(command.chat_options)
        del settings["limit"]
        settings |= {n: getattr(engine, n) if engine.is_lossy else None for n in _CHANGE_LOSSY_TEXT}
        if settings["draft_quantize"] == "auto":
            settings["draft_quantize"] = self._config.auto_draft_quantize
        return settings | {
            "max_tokens": _stored_max_tokens(sampling),
            "seed": sampling.seed or 0,
            "row_settings": options.reads_settings,
            "data_columns": sorted(
                {*self._rows.data_columns, *["labels"] * (not options.row_settings)}
            ),
            "chat": command.wants_chat,
            "system": command.system,
            "chat_date": str(self._config.date),
            "tokenizer": target.tokenizer_revision(),
            **self.dtypes(self._config.device.type),
            "quantize": engine.quantize,
            "model_backend": None if engine.quantize == "none" else target.backend.name,
            "max_model_len": engine.max_model_len,
            "shard": job.shard,
        }

    def dtypes(self, device_type: str) -> dict[str, str]:
        """A GPU's cache follows dtype, so such a job may go on with a CPU's default."""
        given, target = self._call.engine.dtype, self._config.target
        return {
            "dtype": target.auto_dtype(device_type) if given == "auto" else given,
            "kv_cache_dtype": dtype_name(target.cache_dtype) if device_type == "cpu" else "auto",
        }

    def differences(self, state: JobState, earlier: JobState) -> list[str]:
        """Why this job cannot continue the earlier one. `is_outdated` judges max_tokens."""
        if state.input_sha256 is None or earlier.input_sha256 is None:
            return ["a job on standard input or a pipe cannot resume"]
        found = []
        if state.input_sha256 != earlier.input_sha256:
            found.append("the input has changed")
        if state.model_revision != earlier.model_revision:
            found.append(
                f"model was {earlier.model} at revision {earlier.model_revision}, "
                f"and is now {state.model} at {state.model_revision}"
            )
        if state.limit is not None and (earlier.limit is None or state.limit < earlier.limit):
            found.append(_change("limit", earlier.limit, state.limit) + ", but it may only grow")
        was = {name: state.settings[name] for name in ("chat_date", "model_backend")}
        was |= {"special_tokens_in_messages": False, "kv_cache_dtype": "auto"} | _ADDED_OPTIONS
        was |= earlier.settings  # which may lack those
        changed = [
            name
            for name, now in state.settings.items()
            if self._meaning(name, now) != self._meaning(name, was.get(name))
            and name not in ("max_tokens", "data_columns")
        ]
        of_input = {*changed} & InputOptions.declared().keys()
        alike = of_input if of_input and self._reads_alike(was) else ()
        return found + [
            _change(n, was.get(n), state.settings[n]) for n in changed if n not in alike
        ]

    def check_headers(self, earlier: JobState, records: Iterable[bytes]) -> None:
        """Version 1, which stored no date, ran a second header as a row, and misread the rest."""
        if self._rows.new_header and "chat_date" not in earlier.settings:
            above, place = self._rows.new_header
            if sum(1 for _ in records) > len(range(above)[self._call.job.rows]):
                raise InputError(
                    f"{place} of the input is a second header, and the release that began this "
                    "job misread the rows from there on"
                )

    def is_outdated(self, row: InputRow, record: Outline, earlier: JobState) -> bool:
        """Whether a max_tokens that has since grown cut this record."""
        if not self._has_more_room(row, earlier) or record.is_cut_by(self.context) != "max_tokens":
            return False
        with restated(f"max_tokens cannot grow so far for {row.place}: "):  # or the text is lost
            max_tokens = row.params.token_limit(row.is_chat)
            self._capacity.limit(row.params, max_tokens, record.prompt_tokens)
        return True

    def _has_more_room(self, row: InputRow, earlier: JobState) -> bool:
        """Whether its text may now be longer than its record's. It raises if it must be shorter."""
        own, job = row.params, self._call.sampling
        limits = {(each.max_tokens, each.is_set("max_tokens")) for each in (own, job)}
        if row.error or len(limits) > 1:  # the row sets its own
            return False
        was = earlier.settings.get("max_tokens")
        if was == _stored_max_tokens(job):
            return earlier.redoes_cut_rows
        given = SamplingParams().max_tokens if was == _UNSET else was
        old = own.changed({"max_tokens": given}).token_limit(row.is_chat)
        new = own.token_limit(row.is_chat)
        if new is not None and (old is None or new < old):
            before = "unlimited" if old is None else old
            raise InputError(f"max_tokens was {before}, and is now {new}, but it may only grow")
        return old != new or earlier.redoes_cut_rows

    def _meaning(self, name: str, value: Any) -> str:
        """The same for a default, and for that default spelled out."""
        target, sampling = self._config.target, self._call.sampling
        defaults = {
            "top_k": (-1, 0),
            "stop_loops": (None, not sampling.is_set("max_tokens") or sampling.max_tokens is None),
            "dtype": ("auto", target.auto_dtype(self._config.device.type)),
            "kv_cache_dtype": ("auto", dtype_name(target.auto_cache_dtype)),
            "max_model_len": (None, target.own_context),
            "draft_tokens": ("auto", LOSSY_DRAFT_TOKENS),
            "draft_quantize": ("auto", self._config.auto_draft_quantize),
            "add_generation_prompt": (None, not self._call.command.continue_final_message),
            "continue_final_message": (None, False),
            "chat_template_kwargs": (None, "{}"),
            "tools": (None, "[]"),
        }
        default, meant = defaults.get(name, (value, value))
        return json.dumps(meant if value == default else value)  # as the state holds it

    def _reads_alike(self, was: dict[str, Any]) -> bool:
        """Whether the earlier input options give the same rows, as no encoding and utf-8 do."""
        call, rows = self._call, self._rows
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            options = InputOptions.pick(was | {"limit": call.input.limit})
            with RowReader(call._replace(input=options), rows.data_columns) as earlier:
                return all(old == new for old, new in zip_longest(earlier, rows))
        return False


def _stored_max_tokens(sampling: SamplingParams) -> int | str | None:
    return sampling.max_tokens if sampling.is_set("max_tokens") else _UNSET


def _change(name: str, was: object, now: object) -> str:
    """Long values are shown from just before their first difference."""
    texts = [
        "unset" if each is None else json.dumps(each, ensure_ascii=False) for each in (was, now)
    ]
    start = max(0, len(os.path.commonprefix(texts)) - 30)  # noqa: RUF071 (these are not paths)
    old, new = (
        "..." * bool(start) + text[start : start + 70] + "..." * (len(text) > start + 70)
        for text in texts
    )
    return f"{name} was {old}, and is now {new}"
