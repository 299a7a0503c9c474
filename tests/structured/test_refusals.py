"""A form is enforced in full, or refused."""

import json
import random
import subprocess
import sys
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from engine import SamplingParams, errors
from engine.modeling.checkpoint import Checkpoint
from engine.sampling.transformers import sampler
from engine.structured import sandbox
from engine.structured.constraint import Constraint
from tests import tiny
from tests.command import run
from tests.structured.constraints import assert_fits


def error_of(llm, **form):
    return llm.generate("Hi", SamplingParams(max_tokens=1, **form))[0].error


def chain(length, link):
    parts = {str(number): link({"$ref": f"#/$defs/{number + 1}"}) for number in range(length)}
    return {"$defs": parts | {str(length): {"type": "null"}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "'uniqueItems' at # is not supported"),
        ({"items": {"not": {"type": "null"}}}, "'not' at #/items is not supported"),
        ({"anyOf": [{"if": {}, "then": {}}]}, "'if' at #/anyOf/0 is not"),
        ({"dependencies": {"a": ["b"]}}, "'dependencies' at # is not"),
        ({"properties": {"a": {"maxlength": 3}}}, "#/properties/a is not .*mean 'maxLength'"),
        ({"name": "answer", "schema": {"type": "object"}}, "'name' at # is not supported"),
        ({"x-guidance": {"lenient": True}, "format": "nope"}, "'x-guidance' at # is not"),
        ({"type": "string", "format": "nope"}, "'format' at # must be one of .*uuid"),
        ({"items": {"required": True}}, "'required' at #/items must be a list of names"),
        ({"properties": {"required": ["a"]}}, "'properties' at # must be an object with a schema"),
        ({"type": "number", "maximum": 1e20}, "'maximum' at # has a number past"),
        ({"maxLength": 1.5}, "'maxLength' at # must be a whole number"),
        ({"$ref": "other.json"}, "nothing is fetched"),
        ({"$ref": "#/default", "default": {"not": {}}}, "must point to a part"),
        ({"items": {"$id": "a", "items": {"$ref": "#"}}}, "another root"),
        ({"oneOf": [{"type": "string"}, {"minLength": 2}]}, "may overlap; use anyOf"),
        (
            {
                "oneOf": [
                    {"properties": {name: {}}, "type": "object", "required": [name]}
                    for name in "ab"
                ]
            },
            "may overlap",
        ),
        ({"oneOf": [{"type": "object", "properties": {"a": {"const": 1}}}] * 2}, "may overlap"),
        ({"type": "object", "minProperties": 2}, "a key written twice"),
        ({"enum": [[2**53 + 1]]}, "would be rounded"),
        ({"type": "integer", "minimum": 5, "maximum": 2}, "Unsatisfiable"),
        ({"$ref": "#"}, "no text can match it"),
        ({"maximum": "5"}, "maximum"),
        ({"type": "text"}, "'type' at # must be one or more of"),
        ({"properties": ["a"]}, "properties"),
        ({"type": "string", "pattern": "(?=a)"}, "bad regex: look-around"),
        ({"const": "\ud800"}, "not valid Unicode"),
        (chain(5000, lambda ref: {"items": ref}), "too complex to compile"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_schema_that_cannot_be_enforced_is_refused(plain, schema, cause):
    with pytest.raises(ValueError, match=f"^json_schema cannot be enforced: .*{cause}"):
        list(plain.stream("Hi", SamplingParams(json_schema=schema)))


@pytest.mark.parametrize(
    ("regex", "cause"),
    [
        ("(a", "bad regex: unclosed group"),
        ("a\\", "lone backslash"),
        (r"(a)\1", "backreferences are not supported"),
        (r"\ba", r"\b is not supported"),
        (r"(?-u:\xff)", "invalid UTF-8"),
        ("[a&&b]", "no text can match it"),
        ("\ud800", "not valid Unicode"),
        ("(" * 9000 + ")" * 9000, "nested parentheses"),
        ("a?" * 30_000, "too complex to compile"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_regex_that_cannot_be_enforced_is_refused(plain, regex, cause, monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 1)
    error = error_of(plain, regex=regex)
    assert cause in error and "\n" not in error and len(error) < 250


def test_notes_are_allowed_and_names_are_not_keywords(plain):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/a~1b"}}}
    named = {
        "not": {"const": {"if": 1, "title": 2}, "description": "x", "x-order": 1},
        "title": {"type": "string", "format": "date", "default": {"not": 1}, "deprecated": True},
        "list": {"type": "array", "maxItems": 0, "uniqueItems": False},
        "node": {"$ref": "#/$defs/a~1b"},
    }
    schema = {"type": "object", "properties": named, "required": list(named)}
    schema |= {"$defs": {"a/b": node}, "additionalProperties": False, "$id": "urn:a"}
    params = SamplingParams(seed=1, json_schema=schema, max_tokens=500)
    assert_fits(plain.generate("Hi", params), schema)


def fields(**values):
    properties = {name: {"const": value} for name, value in values.items()}
    return {"type": "object", "properties": properties, "required": list(values)}


A, B = {"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}
PARTS = {"$defs": {"a": fields(tag="a"), "b": fields(tag="b"), "c": fields(more=1)}}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"anyOf": [A, fields(x=1)]}, [{"tag": "a"}, {"x": 1}]),
        ({"oneOf": [A, B], "maxProperties": 1}, [{"tag": "a"}, {"tag": "b"}]),
        ({"oneOf": [A, B]}, [{"tag": "a"}, {"tag": "b"}]),
        ({"oneOf": [A, fields(tag="c") | {"required": []}]}, [{"tag": "a"}, {"tag": "c"}]),
        ({"type": "array", "maxItems": 0.0}, [[]]),
        ({"allOf": [A, {"$ref": "#/$defs/c"}, {"maxProperties": 2}]}, [{"tag": "a", "more": 1}]),
        (A | fields(x=1) | {"maxProperties": 2}, [{"tag": "a", "x": 1}]),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5, "multipleOf": 0.5}, [0.5]),
    ],
)
def test_an_object_gets_no_unlisted_key_and_parts_still_combine(plain, schema, values):
    (result,) = plain.generate(
        "Hi", SamplingParams(seed=1, n=40, temperature=9, json_schema=schema | PARTS)
    )
    written = [json.loads(output.text) for output in result.outputs]
    assert all(each in values for each in written) and all(each in written for each in values)


class Refund(BaseModel):
    kind: Literal["refund", "credit"] = "refund"
    urgent: bool


class Track(BaseModel):
    kind: Literal["track"] = "track"


class Both(BaseModel):
    kind: Literal["both"]
    first: "Action"


Action = Annotated[Refund | Track | Both, Field(discriminator="kind")]


def test_pydantics_tagged_unions_get_their_tag_and_no_other_key(plain):
    adapter = TypeAdapter(Action)
    params = SamplingParams(seed=1, n=40, max_tokens=400, json_schema=adapter.json_schema())
    (result,) = plain.generate("Hi", params)
    assert_fits([result], adapter.json_schema())
    parsed = [adapter.validate_json(output.text, extra="forbid") for output in result.outputs]
    assert {type(each) for each in parsed} == {Refund, Track, Both}


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        ("date", ["2024-02-29", "2000-02-29", "0001-12-31"], ["2023-02-29", "1900-02-29"]),
        ("date", ["2023-02-28", "2023-10-30"], ["0000-01-01", "2023-04-31"]),
        ("time", ["23:59:59Z"], ["10:00:60Z"]),
        ("date-time", ["2024-02-29T10:00:59.5Z"], ["2023-02-29T10:00:00Z", "2024-01-01T10:00:60Z"]),
    ],
)
def test_a_date_or_time_is_one_that_exists(plain, form, good, bad):
    for text in good + bad:
        schema = {"type": "string", "format": form}
        grammar = plain._engine.requests.grammars.of(SamplingParams(json_schema=schema), [])
        ids = plain.tokenizer.encode(f'"{text}"', add_special_tokens=False)
        assert (grammar.start.validate_tokens(ids) == len(ids)) == (text in good), text


def test_an_old_draft_hides_no_keyword(plain):
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "const": 7}
    assert plain.generate("Hi", SamplingParams(json_schema=schema))[0].outputs[0].text == "7"


def test_large_forms_of_real_use_run(plain):
    names = [f"name{number}" for number in range(10_000)]
    wide = {"type": "object", "properties": {name: {"const": 1} for name in names[:600]}}
    wide |= {"additionalProperties": False}
    for form in ({"choices": names}, {"json_schema": wide}):
        assert_fits(plain.generate("Hi", SamplingParams(seed=1, max_tokens=999, **form)), **form)


def random_schema(draw, depth):
    def some(**keywords):
        return {name: value for name, value in keywords.items() if draw.random() < 0.5}

    def inner():
        return random_schema(draw, depth - 1)

    low = draw.choice([-2, -0.5, 0, 1, 10])
    match draw.randrange(6 if depth else 3):
        case 0:
            lower = {draw.choice(["minimum", "exclusiveMinimum"]): low}
            upper = {draw.choice(["maximum", "exclusiveMaximum"]): low + draw.choice([0.5, 3])}
            return {"type": draw.choice(["number", "integer"])} | lower | upper
        case 1:
            return {"type": "string", "maxLength": 4} | some(minLength=2, pattern=r'^["\\\d]')
        case 2:
            return {"enum": draw.sample([1.5, True, None, 'q"\n', "é", [1], {"a": 1}], 3)}
        case 3:
            return {"type": "array", "items": inner(), "maxItems": 2} | some(prefixItems=[inner()])
        case 4:
            closed = {"type": "object", "properties": {"a": inner()}, "additionalProperties": False}
            return closed | some(required=["a"], patternProperties={"^x$": inner()})
    return {draw.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]}


def test_random_walks_through_random_schemas_validate_whatever_is_drafted(plain):
    draw, grammars, texts = random.Random(0), plain._engine.requests.grammars, 0
    for schema in (random_schema(draw, 2) for _ in range(150)):
        try:
            grammar = grammars.of(SamplingParams(json_schema=schema), [tiny.END])
        except ValueError:
            continue
        for _ in range(4):
            walker, drafter, tokens = Constraint(grammar), Constraint(grammar), []
            while (mask := walker.masks()[0]) and tiny.END not in tokens:
                legal = [token for token in range(tiny.VOCAB_SIZE) if mask >> token & 1]
                assert drafter.masks(draw.choices(legal, k=3))[0] == mask
                tokens.append(tiny.END if tiny.END in legal[:1] else draw.choice(legal))
                if tokens[-1] != tiny.END:
                    walker.advance(tokens[-1])
                    drafter.advance(tokens[-1])
            text = plain.tokenizer.decode(tokens, skip_special_tokens=True)
            jsonschema.Draft202012Validator(schema).validate(json.loads(text))
            texts += 1
    assert texts > 400


def test_the_command_refuses_a_schema_before_it_loads_weights(target, tmp_path, capfd, monkeypatch):
    monkeypatch.delattr(Checkpoint, "load")
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "Hi"}\n')
    for source in (["--prompt", "Hi"], ["--input", rows]):
        done = run(capfd, "--model", target, *source, "--json-schema", '{"not": {}}')
        assert (done.status, done.out) == (2, "")
        assert "json_schema cannot be enforced: 'not' at # is not supported\n" in done.err


def test_a_missing_extra_is_named(target, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    assert "scripts/setup structured" in error_of(tiny.load(target), choices=["a"])


def test_the_engine_does_not_import_llguidance_unasked():
    check = "import sys, engine.runtime.engine; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_the_sampler_for_transformers_refuses_a_form():
    with pytest.raises(ValueError, match="regex cannot be enforced through generate"):
        sampler(SamplingParams(regex="a"))
