"""Forms to generate under, and a judge that shares nothing with the engine."""

import json
import re

import jsonschema

TICKET = {
    "type": "object",
    "properties": {
        "team": {"enum": ["billing", "shipping", "other"]},
        "summary": {"type": "string", "minLength": 1, "maxLength": 12},
        "priority": {"type": "integer", "minimum": -3, "maximum": 120},
        "steps": {
            "type": "array",
            "minItems": 1,
            "maxItems": 2,
            "items": {
                "type": "object",
                "properties": {
                    "do": {"type": "string", "maxLength": 4},
                    "now": {"type": "boolean"},
                },
                "required": ["do", "now"],
                "additionalProperties": False,
            },
        },
    },
    "required": ["team", "summary", "priority", "steps"],
    "additionalProperties": False,
}
CONSTRAINTS = [
    {"json_schema": TICKET},
    {"regex": r"([ab]{2}-\d ){3,8}"},
    {"choices": ["yes", "yes and no", "nö 🙂"]},
]


def assert_fits(results, json_schema=None, regex=None, choices=None):
    assert results
    for result in results:
        assert result.error is None, result.error
        for output in result.outputs:
            assert output.finish_reason == "stop"
            if json_schema is not None:
                jsonschema.validate(json.loads(output.text), json_schema)
            elif regex is not None:
                assert re.fullmatch(regex, output.text)
            else:
                assert output.text in choices
