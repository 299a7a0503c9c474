"""The manual's examples run, and its links lead somewhere."""

import json
import os
import re
import shutil
import subprocess
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch

from engine.cli import main as cli
from engine.sampling import SamplingBatch, sample
from tests import heads, tiny
from tests.adapters import tuned
from tests.modeling import gguf_models

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    "CHANGELOG.md",
    *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md"))),
]
GUIDES = [f"docs/guides/{path.name}" for path in sorted(ROOT.glob("docs/guides/*.md"))]

# The command is served by this process, which has torch loaded. Scripts that install, test or time
# have tests of their own, so here they need only exist.
PRELUDE = """set -e
exec {STATUSES}<&0 </dev/null
tokenrace() {
  cat >.piped
  printf '%s\\0' $# "$@" >&$CALLS; read -r -u $STATUSES status; return $status
}
scripts/generate() { tokenrace "$@"; }
.venv/bin/python() {
  if [ "$1 $2" = "-m engine.generate" ]; then tokenrace "${@:3}"; else test -f "$ROOT/$1"; fi
}
for name in setup test soak gpu-check check-package; do
  eval "scripts/$name() { test -x \\"\\$ROOT/scripts/$name\\"; }"
done
"""


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    """An empty folder, but that folders with tiny models stand in for real ones."""
    monkeypatch.chdir(tmp_path)
    network = tiny.model(max_position_embeddings=512)
    smol = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M")]
    for name in (*smol, tiny.GPT2, tiny.DISTILGPT2):
        tiny.save(network, name, tiny.byte_tokenizer())


@pytest.fixture
def folder(stand_ins):
    """With the files that the examples name."""
    for name in ("models", "configs"):
        Path(name).symlink_to(ROOT / name)
    rows = [json.dumps({"prompt": "Why?" * count, "category": "ab"[count % 2]}) for count in (1, 2)]
    files = {
        "prompts.jsonl": "\n".join(rows),
        "mt-bench.jsonl": "\n".join(rows),
        "wikitext-2-test.txt": "A few words of prose.",
        "tickets.csv": "ticket,body\n1,My parcel is late.\n",
        "answer.json": '{"type": "boolean"}',
        "batch.jsonl": examples("docs/openai.md", "json")[0],
        **{f"part{number}.jsonl": "" for number in range(1, 8)},
    }
    for name, text in files.items():
        Path(name).write_text(text)
    Path("model-Q4_K_M.gguf").symlink_to(gguf_models.path("llama"))


def serve(script):
    """Runs a script in bash, and returns its exit status."""
    calls, theirs = os.pipe()
    variables = {"CALLS": str(theirs), "ROOT": str(ROOT), "SLURM_ARRAY_TASK_ID": "0"}
    how = {"stdin": subprocess.PIPE, "pass_fds": [theirs], "env": os.environ | variables}
    with subprocess.Popen(["bash", "-c", PRELUDE + script], **how) as shell, open(calls) as pipe:
        os.close(theirs)
        words = iter(lambda: "".join(iter(lambda: pipe.read(1) or "\0", "\0")), None)
        while count := next(words):
            arguments = [next(words) for _ in range(int(count))]
            # tests/batch/test_ray.py starts Ray, and the harness's own tasks need downloads.
            arguments += ["--dry-run"] * ("--ray" in arguments)
            with open(".piped") as piped, mock.patch("sys.stdin", piped):
                is_harness = "lm-eval" in arguments
                status = harness_call(arguments[2:]) if is_harness else cli.main(arguments)
            shell.stdin.write(b"%d\n" % status)
            shell.stdin.flush()
    return shell.returncode


def harness_call(arguments):
    from engine.evaluate.harness import TokenraceLM

    flags = dict(zip(arguments[::2], arguments[1::2], strict=True))
    assert flags.keys() == {"--model", "--model_args", "--tasks"}
    return not TokenraceLM.create_from_arg_string(flags["--model_args"]).max_length


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "sh")])
def test_the_commands_succeed(folder, capfd, page):
    if "my-adapter" in "".join(examples(page, "sh")):
        base = tiny.save(tiny.model(), "base", tiny.byte_tokenizer())
        tuned(base, "my-adapter", target_modules="all-linear")
    if "-assistant" in "".join(examples(page, "sh")):
        for family, name in [("qwen3_5", "Qwen/Qwen3.5-0.8B"), ("gemma4", "google/gemma-4-E2B-it")]:
            pair = heads.Pair(family, family, max_position_embeddings=32)
            tiny.byte_tokenizer().save_pretrained(pair.folder)
            shutil.move(pair.folder, name)
        shutil.move(pair.options["draft"], f"{name}-assistant")
    for script in examples(page, "sh"):
        assert serve(script) == 0, script + capfd.readouterr().err[-2000:]
        Path("results.jsonl").unlink(missing_ok=True)


def test_a_command_that_is_out_of_date_would_be_noticed(folder, capfd):
    assert serve("tokenrace --config gpt2 --promt Hi\ntrue") == 2
    assert serve("scripts/soak\n.venv/bin/python scripts/gone.py") == 1


@pytest.mark.filterwarnings("ignore:these keywords of vLLM")
@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_runs_from_its_first_step_to_its_last(stand_ins, capfd, page):
    steps = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert len(steps) >= 2
    for language, code in steps:
        if language == "python":
            run(code)
        else:
            assert serve(code) == 0, code + capfd.readouterr().err[-2000:]


@pytest.mark.parametrize("page", PAGES + GUIDES)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        text = ((ROOT / page).parent / name if name else ROOT / page).read_text().lower()
        headings = re.findall("^#+ (.*)", text, re.MULTILINE)
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings),
        ]


def test_each_file_that_the_architecture_names_exists():
    files = [str(x) for top in ("engine", "tests", "csrc") for x in (ROOT / top).glob("**/*")]
    files += [str(path) for path in ROOT.iterdir()]
    named = re.findall(
        r"[\w/]+\.py|(?<=`)[\w/]+(?=/`)", (ROOT / "docs/architecture.md").read_text()
    )
    assert len(named) > 40
    assert [name for name in named if not any(each.endswith(f"/{name}") for each in files)] == []


def run(example):
    names = {}
    exec(example, names)
    return names


# Those of embedding.md are run below, and that of clusters.md in tests/batch/test_ray.py.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and not re.search("embedding|clusters", page)]
)
def test_the_python_example_runs(page):
    (example,) = examples(page)
    run(textwrap.dedent(example))


def test_the_custom_generate_example_continues_both_prompts():
    example, _, _ = examples("docs/embedding.md")
    names = run(example)
    assert names["ids"].shape == (2, names["inputs"].input_ids.shape[1] + 16)


def test_the_hand_written_loop_continues_its_prompt():
    _, example, _ = examples("docs/embedding.md")
    assert run(example)["ids"].shape[1] > 2 + 4  # the prompt, and min_tokens


@pytest.mark.gpu
def test_the_cuda_graph_example_draws_what_a_plain_loop_draws():
    _, _, example = examples("docs/embedding.md")
    torch.manual_seed(0)
    names = run(example)

    table, tokens = names["table"].cpu(), torch.tensor([5, 9])
    batch = SamplingBatch(names["params"], tokens[:, None])
    expected = []
    for _ in range(16):
        tokens = sample(table[tokens], batch, backend="reference").token_ids
        batch.append(tokens)
        expected.append(tokens.tolist())
    assert names["steps"] == expected
