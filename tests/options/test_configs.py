"""YAML files and flags."""

from pathlib import Path

import pytest

from engine.options.engine import EngineOptions
from engine.options.flags import CommandLine
from engine.options.sampling import SamplingParams

ROOT = Path(__file__).parents[2]


def read(*arguments):
    line = CommandLine(list(map(str, arguments)), {"a": SamplingParams, "b": EngineOptions})
    return line.values(line.configs)


@pytest.fixture
def config(tmp_path):
    def write(text, name="c.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return f"--config={tmp_path / name}"

    return write


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("temperature: 1e-5", {"temperature": 1e-5}),
        (
            "stop: [no, null, 007, 1.10, '\\n', \"\\n\"]",
            {"stop": ("no", "null", "007", "1.10", "\\n", "\n")},
        ),
        ("stop: END", {"stop": ("END",)}),
        ("top-p: 0.5", {"top_p": 0.5}),
        ("seed: 010", {"seed": 10}),
        ("revision: 1234567", {"revision": "1234567"}),
        ("ignore_eos: Yes", {"ignore_eos": True}),
        ("max_tokens: null", {"max_tokens": None}),
        ("logit_bias: {198: -5, '7': 1e2}", {"logit_bias": {198: -5, 7: 100}}),
        ("# nothing", {}),
    ],
)
def test_an_options_kind_decides_what_its_yaml_means(config, text, values):
    assert read(config(text)) == values


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_with_a_bom_and_crlf_reads_as_the_clean_one(config, encoding):
    text = "top_k: 5\r\nstop: [é]\r\n"
    assert read(config(text, encoding=encoding)) == {"top_k": 5, "stop": ("é",)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("top_p: 0.5\nn: 1\ntop_p: 0.6", "line 3: top_p is set twice"),
        ("top_p: 0.5\ntop-p: 0.6", "line 2: top_p is set twice"),
        ("logit_bias: {1: 2, 1: 3}", "line 1: .*set twice"),
        ("n: 1\ntopp: 0.5", "line 2: unknown option topp; did you mean top_p"),
        ("temperature: true", "line 1: temperature must be"),
        ("temperature: .nan", "line 1: temperature must be"),
        ("n: 1\nstop: [a, b\nseed: 1\n", "line 2: not valid YAML"),
        ("n: 1\n\ttop_k: 2", "line 2: not valid YAML"),
        ("stop: 'a\nn: 1\n", "line 1: not valid YAML"),
        ("- top_k", "line 1: expected lines of"),
        ("stop: &a [*a, *a]", "line 1: its aliases expand"),
        ("model: !!python/object/apply:os.getcwd []", "line 1: .*single value"),
        ("stop: " + "[" * 5000, "nested too deeply"),
        ("#" * 2**21, "bytes at most"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_config_is_refused_with_its_file_and_line(config, text, message):
    with pytest.raises(ValueError, match=f"c.yaml.*{message}"):
        read(config(text))


def test_a_shipped_config_is_found_by_name_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt2").mkdir()  # a model's folder
    values = read("--config", "gpt2", "--config", "creative")
    assert (values["model"], values["temperature"]) == ("openai-community/gpt2", 0.9)
    (tmp_path / "creative").write_text("temperature: 2")
    assert read("--config", "creative") == {"temperature": 2}


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("creativ", "did you mean creative"),
        ("models/gpt2.yaml", "did you mean gpt2"),
        ("mine.yaml", "built in: gpt2, smollm2, creative"),
        (".", "is a folder"),
    ],
)
def test_a_config_that_is_not_there_gets_a_hint(tmp_path, monkeypatch, name, hint):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=hint):
        read("--config", name)


def test_later_configs_win_and_flags_win_even_with_zero(config):
    first = config("temperature: 0.7\nseed: 5\ntop_k: 1\nn: 2\nignore_eos: true\nstop: [a]")
    second = config("top_k: 9", "d.yaml")
    values = read("--seed", 0, first, second, "--temperature", 0, "--no-ignore-eos", "--stop")
    assert values == {
        "temperature": 0,
        "seed": 0,
        "top_k": 9,
        "n": 2,
        "ignore_eos": False,
        "stop": (),
    }


def test_none_undoes_a_configs_value(config):
    earlier = config("logit_bias: {1: 2}\nallowed_token_ids: [1]\nseed: 1")
    values = read(earlier, "--logit-bias", "none", "--allowed-token-ids", "none", "--seed", "none")
    assert values == {"logit_bias": None, "allowed_token_ids": None, "seed": None}


def test_flags_take_lists_json_and_negative_numbers():
    values = read(
        *("--stop", "a", "1", "--stop", "b", "--logit-bias", '{"5": -1}'),
        *("--presence-penalty", "-1e-3", "--max-tokens", "none"),
    )
    assert values == {
        "stop": ("a", "1", "b"),
        "logit_bias": {5: -1},
        "presence_penalty": -0.001,
        "max_tokens": None,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--top_p", "1"], "unknown option --top_p; did you mean --top-p"),
        (["--temp=1"], "unknown option --temp"),
        (["--top-p", "high"], "top_p must be a number from 0 to 1, not 'high'"),
        (["--top-p"], "expected one argument"),
        (["--logit-bias", "{5: 1}"], "logit_bias must be a mapping"),
        (["--stop", "---"], "write --option=VALUE"),
        (["--model", "a", "b"], "unexpected 'b'"),
    ],
)
def test_a_bad_flag_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        read(*arguments)


@pytest.mark.parametrize(
    "name", ["greedy", "precise", "creative", "top_k", "top_p", "min_p", "full_distribution"]
)
def test_each_preset_says_when_to_use_it_and_runs(plain, name):
    path = ROOT / "configs" / f"{name}.yaml"
    assert path.read_text().startswith("# ")
    params = SamplingParams(**read("--config", path), max_tokens=4, ignore_eos=True)
    assert len(plain.generate("Hi", params)[0].outputs[0].token_ids) == 4
