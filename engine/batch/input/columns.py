"""Which of a row's fields are its id, its prompt and its settings."""

import difflib
import functools
import re
import reprlib
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from engine.batch.input.template import Template
from engine.errors import InputError
from engine.options.chat import ROW_CHAT_OPTIONS
from engine.options.input import InputOptions
from engine.options.sampling import SamplingParams

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
CHAT_SETTINGS = ("system", *ROW_CHAT_OPTIONS)
_LONGEST_NAME = 1000

_NESTED = "its options as fields of the row itself"
# What other libraries call our options.
_FOREIGN_NAMES = {
    **dict.fromkeys(
        ("max_new_tokens", "max_completion_tokens", "max_output_tokens", "max_gen_toks"),
        "max_tokens",
    ),
    **dict.fromkeys(("sampling_params", "generation_config", "generation_kwargs"), _NESTED),
    **dict.fromkeys(("system_prompt", "system_message"), "system"),
    **dict.fromkeys(("stop_sequences", "stop_strings"), "stop"),
    **dict.fromkeys(("response_format", "guided_json"), "json_schema"),
    "guided_regex": "regex",
    "guided_choice": "choices",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "thinking_token_budget": "thinking_budget",
    "do_sample": "temperature",
    "enable_thinking": "chat_template_kwargs",
}


class Roles(NamedTuple):
    """The fields' own names. Each dict has them under the name that the job knows."""

    id: str | None
    prompts: dict[str, str]  # with a template, what fills it
    settings: dict[str, str]
    extra: list[str]


class Columns:
    def __init__(self, options: InputOptions, data_columns: Collection[str] = ()) -> None:
        self._options, self._data_columns = options, data_columns
        self.template = Template(options.template) if options.template else None
        named = options.prompt_column
        if self.template:
            aliases = {"prompt": named} if named else {}
            self._prompts = {name: aliases.get(name, name) for name in self.template.names}
        elif named:
            self._prompts = {name_key(named): named}
        else:
            self._prompts = {name: name for name in PROMPT_FIELDS}
        self._id = options.id_column or "id"
        taken = {name_key(name) for name in [self._id, *self._prompts.values()]}
        declared = [*SamplingParams.declared(), *CHAT_SETTINGS]
        self._declared = [name for name in declared if name not in {*taken, *data_columns}]
        self._settings = self._declared if options.reads_settings else []
        if not options.row_settings:  # many data sets have such a column
            self._settings = [name for name in self._settings if name != "labels"]
        self._read = taken | set(self._settings)
        self.roles = functools.lru_cache(64)(self._roles)

    def has_prompt(self, names: Collection[str]) -> bool:
        keys = set(map(name_key, set(names)))
        found = (name_key(name) in keys for name in self._prompts.values())
        return all(found) if self.template else any(found)

    def has_id(self, names: Collection[str]) -> bool:
        return name_key(self._id) in map(name_key, names)

    def is_unread_setting(self, name: str) -> bool:
        """Whether it is named like an option, and is data though nobody said so."""
        if name_key(name) in self._data_columns:
            return self._options.reads_settings
        is_unasked = self._options.row_settings is None and name_key(name) not in self._settings
        return is_unasked and name_key(name) in self._declared

    def misnamed(self, names: Iterable[str]) -> str | None:
        """A message on those that are no settings, but look as if they were meant to be."""
        guesses = ((name, self._likely_option(name)) for name in names)
        found = [f"{name!r:.60} (did you mean {guess}?)" for name, guess in guesses if guess]
        return (
            f"these are no options, so they go to extra: {', '.join(found[:10])}" if found else None
        )

    def _likely_option(self, name: str) -> str | None:
        if not self._settings or (key := name_key(name)) in self._read:
            return None
        long_enough = (each for each in self._settings if len(each) > 7)  # `choice` is no typo
        close = difflib.get_close_matches(key, long_enough, n=1, cutoff=0.88)
        bare = (each for each in self._settings if each.replace("_", "") == key)
        return _FOREIGN_NAMES.get(key) or next(bare, None) or next(iter(close), None)

    def missing(self, names: Collection[str]) -> str | None:
        """What the job asks for that is not among `names`."""
        options, keys = self._options, set(map(name_key, names))
        asked = [("--id-column", options.id_column), ("--prompt-column", options.prompt_column)]
        if self.template:
            asked += [("--template", name) for name in self._prompts.values()]
        for flag, name in asked:
            if name and name_key(name) not in keys:
                close = difflib.get_close_matches(name, list(names)[:1000], n=1)
                hint = f" (did you mean {close[0]!r}?)" if close else ""
                if flag == "--template" and not close:
                    hint = " (write {{" + name + "}} to keep it as text)"
                return f"{flag} names {name!r}, but no column has that name{hint}"
        if not self.has_prompt(names):
            return (
                f"no column is named {', '.join(PROMPT_FIELDS[:2])} or {PROMPT_FIELDS[2]}; "
                "give --prompt-column or --template, or --input-format text for a prompt a line"
            )
        return None

    def distinct(self, header: Sequence[str]) -> list[str]:
        """A repeated name gets its column's number, unless the job would have to choose."""
        names, seen = [], set()
        for number, name in enumerate(header, 1):
            if name and name in seen:
                if name_key(name) in self._read:
                    raise self._two_of(name, name)
                name = f"{name} (column {number})"
            names.append(name)
            seen.add(name)
        return names

    def _roles(self, names: tuple[str, ...]) -> Roles:
        by_key = defaultdict(list)
        for name in names:
            by_key[name_key(name)].append(name)

        def find(wanted: dict[str, str]) -> dict[str, str]:
            found = {}
            for role, name in wanted.items():
                alike = by_key.get(name_key(name), [])
                if len(alike) > 1 and name not in alike:
                    raise self._two_of(*alike[:2])
                if alike:
                    found[role] = name if name in alike else alike[0]
            return found

        row_id, prompts = find({"id": self._id}).get("id"), find(self._prompts)
        settings = find({name: name for name in self._settings})
        used = {row_id, *settings.values(), *(() if self.template else prompts.values())}
        return Roles(row_id, prompts, settings, [name for name in names if name not in used])

    def _two_of(self, first: str, second: str) -> InputError:
        remedy = "give --no-row-settings"
        if name_key(first) not in self._settings:
            remedy = "spell the right one exactly in --prompt-column, --id-column or --template"
        names = f"{reprlib.repr(first)} and {reprlib.repr(second)}"
        can_choose = first != second or name_key(first) in self._settings
        return InputError(
            f"two columns have one name, {names}; rename one" + f", or {remedy}" * can_choose
        )


def name_key(name: str) -> str:
    """The same for `Max Tokens `, `max-tokens` and `max_tokens`."""
    text = unicodedata.normalize("NFKC", name[:_LONGEST_NAME]).casefold()
    return re.sub(r"[\s_-]+", "_", text.replace("\ufeff", "").strip())
