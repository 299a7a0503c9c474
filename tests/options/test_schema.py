"""json_schema as a keyword, a flag, a file and YAML, and the limits on what options hold."""

import itertools
import json
import math
import pickle
from dataclasses import asdict, replace
from types import MappingProxyType

import pytest

from engine.options.flags import CommandLine
from engine.options.sampling import SamplingParams

SCHEMA = {"properties": {"é": {"enum": ["no", "007", "1", 1, 1e-5, True, None]}, "a": {}}}


def read(*arguments):
    line = CommandLine(list(map(str, arguments)), {"sampling": SamplingParams})
    values = line.values(line.configs)
    return SamplingParams.pick(values), line.files


@pytest.fixture
def write(tmp_path):
    def written(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return str(tmp_path / name)

    return written


def test_a_schema_is_plain_data_in_which_order_counts():
    params = SamplingParams(json_schema=SCHEMA, stop=["a"])
    assert json.loads(params.json_schema) == SCHEMA
    for spelling in (json.dumps(SCHEMA, indent=4), MappingProxyType(SCHEMA)):
        assert replace(params, json_schema=spelling) == params
    assert pickle.loads(pickle.dumps(params)) == params
    assert SamplingParams(**json.loads(json.dumps(asdict(params)))) == params
    assert replace(params, json_schema=json.dumps(SCHEMA, sort_keys=True)) != params


def test_a_change_checks_no_other_schema_or_list_again():
    for params in SamplingParams(json_schema=SCHEMA), SamplingParams(choices=["a"]):
        name, changed = params.constraint_name, params.overridden({"seed": 1})
        assert (changed.seed, params.seed) == (1, None)
        assert getattr(changed, name) is getattr(params, name)
        with pytest.raises(ValueError, match="stop_token_ids has a bad entry"):
            params.overridden({"stop_token_ids": ["b"]})


def doubled(times):
    value = ["a" * 100]
    for _ in range(times):
        value = [value, value]
    return value


def circular():
    value = {}
    value["items"] = value
    return value


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": __file__}, "json_schema is not valid JSON"),
        ({"json_schema": "[]"}, "json_schema must be a JSON object"),
        ({"json_schema": b"{}"}, "json_schema must be a JSON object"),
        ({"json_schema": True}, "json_schema must be a JSON object"),
        ({"json_schema": '{"a": 1, "a": 2}'}, "has the key 'a' twice"),
        ({"json_schema": {"const": math.nan}}, "only what JSON can"),
        ({"json_schema": {"enum": {1}}}, "only what JSON can: it has a set"),
        ({"json_schema": circular()}, "only what JSON can"),
        ({"json_schema": {"enum": doubled(60)}}, "1,048,576 characters at most"),
        ({"json_schema": '{"a":' * 101 + "1" + "}" * 101}, "100 levels at most"),
        ({"json_schema": "[" * 100_000}, "100 levels at most"),
        ({"regex": "a" * 65_537}, "regex may hold 65,536 characters"),
        ({"regex": ""}, "regex must be text that is not empty"),
        ({"choices": []}, "choices must not be empty"),
        ({"choices": ["a", 1]}, "choices has a bad entry"),
        ({"choices": itertools.repeat("a")}, "choices may have 10,000 entries"),
        ({"stop": ["a"] * 1025}, "stop may have 1,024 entries"),
        ({"stop": ["a" * 4097]}, "stop has a bad entry: each may hold 4,096 characters"),
        ({"n": 65_537}, "n must be a whole number from 1 to 65536"),
        ({"regex": "a", "json_schema": {}}, "json_schema and regex are set"),
    ],
    ids=itertools.count(),
)
def test_a_bad_form_or_one_past_a_limit_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams(**settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_flag_or_a_config_names_a_file_however_it_was_saved(write, encoding):
    text = json.dumps(SCHEMA, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    path, expected = write("answer.json", text, encoding), SamplingParams(json_schema=SCHEMA)
    config = write("c.yaml", f"json-schema: {path}")
    assert read("--json-schema", path) == (expected, [path])
    assert read("--config", config) == (expected, [config, path])
    assert read("--json-schema", text) == (expected, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1,\n}', r"a.json: json_schema is not valid JSON: .*\(line [23], column"),
        ('{\n"é": 1}', "a.json, line 2: not valid utf-8"),
        ("", "a.json: json_schema is not valid JSON"),
        (" " * 2**23, "a.json: json_schema may hold 1,048,576"),
    ],
    ids=itertools.count(),
)
def test_a_broken_file_is_refused_with_its_name_and_line(write, text, message):
    with pytest.raises(ValueError, match=message):
        read("--json-schema", write("a.json", text, "latin-1"))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"nor a file that opens: .*a\.json: No such file"):
        read("--json-schema", tmp_path / "a.json")


def test_a_schema_may_be_nested_yaml(write):
    text = "json_schema:\n properties:\n  é: {enum: [no, 007, '1', 1, 1e-5, True, ~]}\n  a: {}"
    assert read("--config", write("c.yaml", text))[0] == SamplingParams(json_schema=SCHEMA)
    shared = read("--config", write("c.yaml", "json_schema: {anyOf: [&a {const: 1}, *a]}"))[0]
    assert json.loads(shared.json_schema) == {"anyOf": [{"const": 1}] * 2}


def bomb(link):
    levels = (f"  l{n}: &l{n} {link.replace('*', f'*l{n - 1}')}\n" for n in range(1, 40))
    return "json_schema:\n  l0: &l0 {a: b}\n" + "".join(levels)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (bomb("[*, *, *]"), "its aliases expand"),
        (bomb("{<<: [*, *, *]}"), "its aliases expand"),
        ("json_schema: &a {items: *a}", "its aliases expand"),
        ("banned_token_ids: [&a " + "x" * 9000 + ", *a" * 900 + "]", "its aliases expand"),
        ("json_schema:\n a: &a {b: c}\n d: {<<: *a}", "merge key of line 3"),
        ("json_schema:\n type: a\n type: b", "'type' is set again in line 3"),
        ("json_schema: {[a]: b}", "expected a single value"),
        ("&a {<<: *a}", "unknown option <<"),
    ],
    ids=itertools.count(),
)
def test_yaml_that_expands_without_end_or_is_not_json_is_refused(write, text, message):
    with pytest.raises(ValueError, match=f"c.yaml, line 1: .*{message}"):
        read("--config", write("c.yaml", text))


def test_a_later_form_unsets_an_earlier_one(write):
    first, second = write("a.yaml", "regex: a"), write("b.yaml", "choices: [yes, 1]")
    assert read("--config", first, "--config", second)[0] == SamplingParams(choices=["yes", "1"])
    assert read("--config", first, "--json-schema", "{}")[0] == SamplingParams(json_schema={})
    assert read("--config", first, "--json-schema", "none")[0] == SamplingParams(regex="a")
