"""Makes a row that is ready to run from its fields. A bad one gets an error, and nothing raises."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from engine.batch.input.cells import NOT_SET, read_setting
from engine.batch.input.columns import CHAT_SETTINGS, PROMPT_FIELDS, Columns, Roles
from engine.batch.input.entry import Entry, typed_entry
from engine.batch.input.lines import parse_json
from engine.batch.input.template import Template
from engine.batch.openai.requests import DEFAULT_ENDPOINT, fill, is_request
from engine.batch.row import InputRow, RowId
from engine.batch.strict_json import plain, without_nulls
from engine.errors import InputError, restated
from engine.options.call import Call
from engine.options.command import CommandOptions
from engine.options.declare import by_name
from engine.options.sampling import SamplingParams
from engine.options.seeds import row_seed
from engine.text.messages import Conversation

_IF_DATA = " (if it is no setting, give --no-row-settings)"


class RowMaker:
    def __init__(self, call: Call, data_columns: Collection[str] = ()) -> None:
        """`data_columns` are never settings."""
        self.columns = Columns(call.input, data_columns)
        self._command, self._options = call.command, call.input
        self._job_seed = call.sampling.seed or 0
        self._unseeded = call.sampling.changed({"seed": None})
        self._declared = by_name([SamplingParams, CommandOptions])

    def row(self, fields: Mapping[str, Any], place: str, default_id: RowId) -> InputRow:
        """From typed values, such as a row of an Arrow table."""
        entry = typed_entry(place, fields)
        return self.from_entry(entry, default_id, self.is_openai(entry))

    def is_openai(self, entry: Entry) -> bool:
        """Naming the prompt's columns says that `custom_id` and `body` are ordinary ones."""
        is_named = self._options.template or self._options.prompt_column
        return not is_named and not entry.is_cells and is_request(entry.fields)

    def from_entry(self, entry: Entry, default_id: RowId, is_openai: bool) -> InputRow:
        row = InputRow(entry.place, str(default_id) if is_openai else default_id, self._unseeded)
        row.endpoint = DEFAULT_ENDPOINT if is_openai else None
        try:
            if entry.error:
                row.error = entry.error
                if (name := self.columns.roles(tuple(entry.fields)).id) is not None:
                    row.id = _checked_id(entry.fields[name], row.id)
            elif is_openai:
                fill(row, entry.fields, self._command)
            else:
                self._fill(row, entry)
        except InputError as error:
            row.error = str(error)
        if row.params.seed is None:
            row.params = row.params.changed({"seed": row_seed(self._job_seed, row.id)})
        return row

    def _fill(self, row: InputRow, entry: Entry) -> None:
        """`extra`, the id, the seed and n go first, so that a failed row's record has them."""
        fields = entry.fields
        roles = self.columns.roles(tuple(fields))
        row.extra = plain({name: fields[name] for name in roles.extra})
        if roles.id is not None:
            row.id = _checked_id(fields[roles.id], row.id)
        of_chat = {name: roles.settings[name] for name in CHAT_SETTINGS if name in roles.settings}
        with restated(after=_IF_DATA):
            for names in (["seed"], ["n"], roles.settings.keys() - {"seed", "n", *of_chat}):
                if own := {name: at for name, at in roles.settings.items() if name in names}:
                    row.params = row.params.overridden(self._settings(entry, own))
        template = self.columns.template
        prompt = _filled(template, fields, roles) if template else self._prompt(entry, roles)

        is_chat = self._command.wants_chat
        if self._command.chat is None and "system" in of_chat:  # as --system does
            is_chat = is_chat or fields[of_chat["system"]] not in (None, "")
        if isinstance(prompt, str) and is_chat:
            prompt = _as_chat(prompt, self._command)
        if not isinstance(prompt, Conversation):  # nothing reads these, so they are data
            row.extra |= plain({column: fields[column] for column in of_chat.values()})
        elif of_chat:
            with restated(after=_IF_DATA):
                changes = self._settings(entry, of_chat)
                system = self._declared["system"].check(changes.pop("system", prompt.system))
                prompt = Conversation(prompt.messages, system, prompt.options.overridden(changes))
        row.prompt = prompt

    def _settings(self, entry: Entry, columns: dict[str, str]) -> dict[str, Any]:
        how, settings = (entry.is_cells, self._options.decimal_comma), {}
        for name, column in columns.items():
            given = without_nulls(entry.fields[column]) if entry.is_typed else entry.fields[column]
            if (value := read_setting(self._declared[name], given, *how)) is not NOT_SET:
                settings[name] = value
        return settings

    def _prompt(self, entry: Entry, roles: Roles) -> object:
        values = {name: entry.fields[column] for name, column in roles.prompts.items()}
        given = {name: value for name, value in values.items() if value not in (None, "")}
        if not given and not entry.is_cells:  # JSON can tell an empty prompt from none
            given = {name: value for name, value in values.items() if value == ""}
        named = self._options.prompt_column
        if named and not given:
            raise InputError(f"the row has no {named}")
        if len(given) != 1:
            found = f"{' and '.join(given)}; choose with --prompt-column" if given else "none"
            raise InputError(f"a row needs one of {', '.join(PROMPT_FIELDS)}, but has {found}")

        ((name, value),) = given.items()
        if name in PROMPT_FIELDS[1:]:
            value = _listed(name, value)
            is_chat = name == "messages"
        elif isinstance(value, str):
            return value
        else:
            is_chat = isinstance(value, list) and any(isinstance(item, dict) for item in value[:1])
            if not (is_chat or (named and isinstance(value, list))):
                raise InputError(f"{named or name} must be text")
        if not is_chat:
            return value
        return _conversation(without_nulls(value) if entry.is_typed else value, self._command)


def single_prompt(text: str, call: Call) -> str | Conversation:
    text = templated(text, call)
    return _as_chat(text, call.command) if call.command.wants_chat else text


def templated(text: str, call: Call) -> str:
    """A prompt that is no row fills a template's {prompt}."""
    if not call.input.template:
        return text
    template = Template(call.input.template)
    if template.names != ["prompt"]:
        raise InputError("with --prompt, --template may name only {prompt}")
    return template.fill({"prompt": text})


def _as_chat(text: str, command: CommandOptions) -> Conversation:
    return _conversation([{"role": "user", "content": text}], command)


def _conversation(messages: object, command: CommandOptions) -> Conversation:
    return Conversation(messages, command.system, command.chat_options)


def _checked_id(value: Any, default: RowId) -> RowId:
    if value is None or (isinstance(value, str) and not value.strip()):
        return default
    if type(value) is float and math.isfinite(value):
        # A table with empty cells exports its whole numbers as 5.0.
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    if type(value) is str or type(value) is int:
        return value
    raise InputError("id must be text or a number")


def _filled(template: Template, fields: dict[str, Any], roles: Roles) -> str:
    for name in template.names:
        if name not in roles.prompts:
            raise InputError(f"the row has no {name}, which the template names")
    values = plain({name: fields[column] for name, column in roles.prompts.items()})
    if all(value in (None, "") for value in values.values()):
        raise InputError(f"the row has nothing in {' or '.join(values)} to fill the template")
    return template.fill(values)


def _listed(name: str, value: Any) -> list[Any]:
    with restated(f"{name} must be a list, and its text is "):
        listed = parse_json(value) if isinstance(value, str) else value
    if not isinstance(listed, list):
        raise InputError(f"{name} must be a list")
    return listed
