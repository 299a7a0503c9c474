"""The same command continues a job, whatever stopped it."""

import errno
import fcntl
import hashlib
import json
import os
import random
import shutil
import signal
import threading
from datetime import date
from pathlib import Path

import pytest

from engine.batch import worker
from engine.batch.output.record_file import RecordFile
from engine.modeling.checkpoint import Checkpoint
from tests import tiny
from tests.batch.apart import run_apart
from tests.command import run

ROWS = [
    {"prompt": "Oncé", "team": "☃"},
    {"prompt": "a" * 40, "max_tokens": 30},  # too much for a cache of 64 tokens
    {"prompt": 5},
    {"prompt": "Twice"},
    {"prompt": "b" * 40, "max_tokens": 30},
    {"prompt": "Thrice"},
]
SMALL_CACHE = ["--kv-cache-tokens", 64]


class Job:
    def __init__(self, capfd, model, folder):
        self._capfd, self.folder = capfd, folder
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.state = folder / "out.jsonl.job"
        self.call = ["--model", model, "--device", "cpu", "--max-tokens", 3, "--input", self.input]
        self.write(ROWS)

    def write(self, rows):
        self.input.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))

    def __call__(self, *flags):
        return run(self._capfd, *self.call, "--output", self.output, *flags)

    def apart(self, *flags, **how):
        return run_apart([*self.call, "--output", self.output, *flags], self.folder, **how)

    def unbroken(self, *flags):
        return run(self._capfd, *self.call, *flags).out.encode()

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.glob("out*")}

    @property
    def bytes(self):
        return self.output.read_bytes() if self.output.exists() else b""

    @property
    def is_complete(self):
        return json.loads(self.state.read_text())["complete"]


@pytest.fixture
def job(capfd, target, tmp_path):
    return Job(capfd, target, tmp_path)


@pytest.fixture
def begun(monkeypatch):
    ids, request_for = [], worker.request_for
    monkeypatch.setattr(
        worker, "request_for", lambda row, builder: ids.append(row.id) or request_for(row, builder)
    )
    return ids


def many_rows(count):
    lengths = random.Random(0)
    return [{"prompt": f"Row {row}", "max_tokens": lengths.randint(1, 8)} for row in range(count)]


@pytest.mark.parametrize("kills", [6, pytest.param(20, marks=pytest.mark.exhaustive)])
def test_a_job_killed_at_random_moments_ends_as_an_unbroken_one_and_redoes_little(job, kills):
    job.write(many_rows(75 * kills))
    moments, done = random.Random(1), 0
    for kill in range(kills):
        # Every fourth is killed as it starts up.
        count, span = (moments.randint(1, 50), 0.005) if kill % 4 else (0, 0.05)
        moment = (count, signal.SIGPROF, moments.uniform(1e-4, span))
        status, _, begun = job.apart("--max-batch-size", 2, before_row=moment)
        assert status == -signal.SIGPROF
        assert begun == list(range(done, done + len(begun)))
        finished = job.bytes.count(b"\n") - done
        assert 0 <= len(begun) - finished <= 32  # the window of a batch of 2
        done += finished
    assert done > 5 * kills
    assert not job.is_complete
    assert job().status == 0
    assert (job.bytes, job.is_complete) == (job.unbroken(), True)


@pytest.mark.parametrize(
    ("how", "status", "message"),
    [
        ({"before_row": (100, signal.SIGINT, 0.001)}, 130, "interrupted"),
        ({"before_row": (100, signal.SIGTERM, 0.001)}, 143, ""),
        ({"most_bytes": 10_000}, 2, "out.jsonl: File too large"),
    ],
    ids=["Ctrl-C", "SIGTERM", "full disk"],
)
def test_a_job_that_is_stopped_says_so_and_continues(job, how, status, message):
    job.write(many_rows(400))
    code, said, _ = job.apart("--max-batch-size", 4, **how)
    assert (code, job.is_complete) == (status, False)
    assert message in said
    assert "the same command continues" in said
    assert "Traceback" not in said
    kept = job.bytes.count(b"\n")
    assert f"continuing after {kept} row" in job().err
    assert job.bytes == job.unbroken()


def test_results_cut_at_any_byte_keep_exactly_their_whole_records(job):
    job()
    whole, rows = job.bytes, [type("Row", (), {"id": index}) for index in range(len(ROWS))]
    for size in range(len(whole) + 1):
        job.output.write_bytes(whole[:size])
        file = RecordFile(job.output)
        kept = len([*file.check(iter(rows))])
        file.drop_unchecked()
        file.close()
        assert kept == whole[:size].count(b"\n")
        assert job.bytes == b"".join(whole.splitlines(keepends=True)[:kept])


def test_cut_results_end_as_an_unbroken_runs_and_only_the_missing_rows_run(job, begun):
    first = job()
    whole = job.bytes
    line, inside_a_character = whole.index(b"\n"), whole.index("☃".encode()) + 1
    for size in (0, 3, inside_a_character, line, line + 1, len(whole) // 2, len(whole) - 1):
        job.output.write_bytes(whole[:size])
        begun.clear()
        again = job()
        assert (again.status, job.bytes) == (first.status, whole)
        assert begun == list(range(whole[:size].count(b"\n"), len(ROWS)))
        assert "done: 6 rows, 1 failed, 5 cut by max_tokens" in again.err


@pytest.mark.parametrize("hole", [slice(300, None), slice(300, 700), slice(0, 512)])
def test_blocks_that_a_power_cut_left_as_zeros_are_written_again(job, hole):
    job()
    whole = bytearray(expected := job.bytes)
    whole[hole] = bytes(len(whole[hole]))
    job.output.write_bytes(whole)
    job()
    assert job.bytes == expected


def test_a_complete_job_says_so_with_its_status_and_loads_no_weights(job, monkeypatch):
    job()
    before = job.files()
    monkeypatch.delattr(worker, "Engine")
    again = job()
    assert (again.status, job.files()) == (3, before)
    assert "done: 6 rows, 1 failed, 5 cut by max_tokens | nothing was left to run" in again.err


def test_the_state_holds_what_the_manual_says(job, target):
    job("--temperature", 0.5, "--limit", 4)
    state = json.loads(job.state.read_text())
    settings = state.pop("settings")
    assert state.pop("model_revision").startswith("sha256:")
    assert state == {
        "format": "tokenrace job",
        "version": 2,
        "first_version": 2,
        "redoes_cut_rows": False,
        "complete": True,
        "model": target,
        "input_sha256": hashlib.sha256(job.input.read_bytes()).hexdigest(),
        "limit": 4,
    }
    assert (settings["temperature"], settings["seed"], settings["shard"]) == (0.5, 0, "0/1")


def test_a_hub_models_revision_is_its_commit(job):
    job("--model", tiny.DISTILGPT2, "--limit", 1)
    revision = json.loads(job.state.read_text())["model_revision"]
    assert len(bytes.fromhex(revision)) == 20


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        ("--temperature 0.5", "temperature was 1.0, and is now 0.5"),
        ("--seed 1 --n 2", "seed was 0, and is now 1; n was 1, and is now 2"),
        ("--system Hi", 'system was unset, and is now "Hi"'),
        ("--template Q:{prompt}", "template was unset"),
        ("--no-row-settings", "row_settings was true"),
        ("--quantize int8", 'quantize was "none", and is now "int8"'),
        ("--kv-cache-dtype float16", 'kv_cache_dtype was "float32", and is now "float16"'),
        ("--max-model-len 100", "max_model_len was unset"),
        ("--draft ngram --verify candidates", 'verify was unset, and is now "candidates"'),
        ("--shard 1/2", 'shard was "0/1"'),
        ("--max-tokens 2", "max_tokens was 3, and is now 2, but it may only grow"),
        ("--encoding cp1252", 'encoding was unset, and is now "cp1252"'),
        ("--id-column team", "id_column was unset"),
        ("--chat-date 2001-02-03", 'and is now "2001-02-03"'),
        ("--stop-loops", "stop_loops was unset"),
        ("--limit 3", "limit was 4, and is now 3"),
    ],
)
def test_other_settings_are_refused_by_name_and_nothing_changes(job, flags, difference):
    job("--limit", 4)
    before = job.files()
    refused = job("--limit", 4, *flags.split())
    assert (refused.status, job.files()) == (2, before)
    assert difference in refused.err
    assert "--overwrite" in refused.err


def test_a_long_setting_is_shown_where_it_differs(job):
    job("--system", "x" * 500 + " be brief " + "y" * 500)
    message = job("--system", "x" * 500 + " be kind " + "y" * 500).err
    assert all(part in message for part in ("be brief", "be kind"))
    assert len(message) < 600


def test_another_input_is_refused_and_a_copy_is_not(job, tmp_path):
    job("--limit", 2)
    assert job("--input", shutil.copy(job.input, tmp_path / "copy.jsonl")).status == 3
    job.write([*ROWS[:-1], {"prompt": "thrice"}])
    assert "the input has changed" in job().err


def test_other_weights_in_the_same_folder_are_refused_and_a_moved_folder_is_not(
    job, target, tmp_path
):
    job("--limit", 1)
    moved = shutil.copytree(target, tmp_path / "moved")
    assert job("--model", moved, "--limit", 2).status == 0
    tiny.save(tiny.blurred(tiny.model()), moved)
    assert f"model was {moved} at revision sha256:" in job("--model", moved).err


def test_a_job_begun_with_no_draft_goes_on_under_the_default_and_a_lossy_one_does_not(job):
    job("--limit", 1, "--draft", "none")
    assert json.loads(job.state.read_text())["settings"]["draft"] is None  # as in earlier releases
    job("--limit", 3, "--verify", "candidates")  # under which auto drafts nothing
    job()
    assert job.bytes == job.unbroken("--draft", "none")
    job("--overwrite", "--limit", 1, "--draft", "ngram", "--verify", "candidates")
    refused = job("--verify", "candidates")
    assert (refused.status, 'draft was "ngram", and is now unset' in refused.err) == (2, True)


def test_another_batch_size_an_exact_draft_and_a_larger_limit_continue(job, draft, begun):
    job("--limit", 1)
    job("--limit", 4, "--max-batch-size", 1, "--seed", 0, "--no-prefix-cache")
    job("--draft", draft, "--draft-tokens", 2, "--sampler", "reference")
    assert begun == list(range(len(ROWS)))
    assert job.bytes == job.unbroken()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda job: job.state.unlink(), "no out.jsonl.job says that it is a job's"),
        (lambda job: job.state.write_text("#SBATCH -n 1"), "is not a job's state"),
        (lambda job: job.state.write_text('{"format": "tokenrace job", "version": 3}'), "later"),
        (lambda job: job.output.write_text("my notes"), "line 1: it is not a record"),
        (lambda job: job.output.write_text('{"id": 0}\n'), "line 1: it is not a record"),
        (lambda job: job.output.write_text(job.bytes.decode(), "utf-16"), "it is not a record"),
        (lambda job: job.output.write_bytes(job.bytes * 2), "line 7: expected the end"),
        (
            lambda job: job.output.write_bytes(job.bytes.partition(b"\n")[2]),
            "line 1: expected the record of id 0",
        ),
    ],
    ids=["no state", "other state", "later", "notes", "JSON", "UTF-16", "longer", "line removed"],
)
def test_a_file_that_is_not_ours_is_replaced_only_when_asked(job, change, message):
    job()
    ours = job.files()
    change(job)
    changed = job.files()
    refused = job()
    assert (refused.status, job.files()) == (2, changed)
    assert message in refused.err
    assert (job("--overwrite").status, job.files()) == (3, ours)


def test_removing_the_results_starts_a_new_job(job):
    job()
    job.output.unlink()
    job("--seed", 4)
    assert job.bytes == job.unbroken("--seed", 4)


def test_a_model_that_fails_to_load_changes_nothing_even_under_overwrite(job, target, tmp_path):
    broken = shutil.copytree(target, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"nothing")
    assert (job("--model", broken).status, job.files()) == (2, {})
    job()
    before = job.files()
    assert (job("--model", broken, "--overwrite").status, job.files()) == (2, before)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_two_jobs_cannot_write_one_file(job, tmp_path, link):
    job("--limit", 1)
    before, output = job.bytes, job.output
    if link:
        link(job.output, output := tmp_path / "link")
    holder = RecordFile(job.output)
    refused = job("--output", output, "--overwrite")
    holder.close()
    assert (refused.status, job.bytes) == (2, before)
    assert "another job is writing it" in refused.err
    assert job().status == 3


def at_row(monkeypatch, index, act):
    request_for = worker.request_for

    def acting(row, builder):
        if row.id == index:
            monkeypatch.setattr(worker, "request_for", request_for)
            act()
        return request_for(row, builder)

    monkeypatch.setattr(worker, "request_for", acting)


@pytest.mark.parametrize("count", [0, 600])
def test_an_input_that_changes_under_a_job_stops_it_with_sound_records(job, monkeypatch, count):
    rows = [{"prompt": f"old {row}"} for row in range(600)]
    job.write(rows)
    expected = job.unbroken()
    at_row(monkeypatch, 100, lambda: job.write([{"prompt": f"new {row}"} for row in range(count)]))
    done = job("--max-batch-size", 4)
    assert (done.status, job.is_complete) == (2, False)
    assert "in.jsonl: it changed while the job ran" in done.err
    assert "the same command" not in done.err
    job.write(rows)
    assert (job().status, job.bytes) == (0, expected)


@pytest.mark.parametrize("index", [0, 5])
def test_a_job_whose_results_are_replaced_stops_and_leaves_the_new_ones(job, monkeypatch, index):
    def start_another():
        job.output.unlink()
        job.output.touch()
        job.state.write_text("another job's")

    at_row(monkeypatch, index, start_another)
    done = job("--max-batch-size", 1)
    assert (done.status, "out.jsonl was removed or replaced" in done.err) == (2, True)
    assert "the same command" not in done.err
    assert job.files() == {"out.jsonl": b"", "out.jsonl.job": b"another job's"}


def test_an_output_named_as_another_format_gets_a_warning(job, recwarn):
    job("--output", job.folder / "out.csv")
    job()
    said = [str(each.message) for each in recwarn if "gets plain JSON Lines" in str(each.message)]
    assert len(said) == 1 and "out.csv" in said[0]


def test_a_file_system_with_no_locks_gets_a_warning(job, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(RuntimeWarning, match="run only one job"):
        assert job().status == 3


def test_an_input_that_is_the_states_file_is_refused(job):
    refused = job("--input", shutil.copy(job.input, job.state), "--overwrite")
    assert (refused.status, job.state.read_bytes()) == (2, job.input.read_bytes())


def test_a_pipe_runs_once_and_cannot_resume(job, tmp_path):
    job.write(ROWS[2:4])

    def through_a_pipe(*flags):
        os.mkfifo(pipe := tmp_path / "pipe")
        writer = threading.Thread(target=pipe.write_bytes, args=[job.input.read_bytes()])
        writer.start()
        done = job("--input", pipe, *flags)
        writer.join()
        pipe.unlink()
        return done

    assert (through_a_pipe().status, job.bytes) == (3, job.unbroken())
    assert "cannot resume" in through_a_pipe().err
    assert through_a_pipe("--overwrite").status == 3


def test_retry_errors_runs_the_failed_rows_and_the_rest_and_keeps_the_order(job, begun):
    job(*SMALL_CACHE, "--limit", 5)
    job.output.chmod(0o600)
    assert job.bytes.count(b"can never fit") == 2
    begun.clear()
    retried = job("--retry-errors")
    assert begun == [1, 2, 4, 5]
    assert "done: 6 rows, 1 failed" in retried.err
    assert (job.bytes, job.output.stat().st_mode & 0o777) == (job.unbroken(), 0o600)
    assert sorted(job.files()) == ["out.jsonl", "out.jsonl.job"]


@pytest.mark.parametrize("flag", ["--retry-errors", "--overwrite", "--max-tokens=5"])
def test_a_job_stopped_before_any_one_change_to_its_files_loses_nothing(job, monkeypatch, flag):
    always = [flag] * ("max-tokens" in flag)
    expected = job.unbroken(*always)
    job(*([] if always else SMALL_CACHE), "--limit", 5, *(["--seed", 1] * (flag == "--overwrite")))
    before, left = job.files(), 0

    def fuse(real):
        def change(*arguments):
            nonlocal left
            if (left := left - 1) == 0:
                raise KeyboardInterrupt
            return real(*arguments)

        return change

    for owner, name in [(RecordFile, "append"), (RecordFile, "drop_unchecked"), (Path, "replace")]:
        monkeypatch.setattr(owner, name, fuse(getattr(owner, name)))
    for changes in range(1, 99):
        for path in job.folder.glob("out*"):
            path.unlink()
        for name, data in before.items():
            (job.folder / name).write_bytes(data)
        left = changes
        if job(flag).status != 130:
            break
        is_untouched = job.bytes == before["out.jsonl"]
        job(*always or [flag] * is_untouched)
        assert (job.bytes, job.is_complete) == (expected, True)
    assert 8 < changes < 98


def test_a_stopped_retry_does_not_run_its_finished_rows_again(job, begun):
    job(*SMALL_CACHE)
    expected = job.unbroken()
    Path(f"{job.state}.retry").write_bytes(b"".join(expected.splitlines(keepends=True)[:4])[:-9])
    begun.clear()
    job("--retry-errors")
    assert (begun, job.bytes) == ([4], expected)


def test_rows_wait_behind_a_slow_one_in_a_window_of_16_batches(job, monkeypatch):
    slow = {"prompt": "a", "max_tokens": 300, "ignore_eos": True}
    job.write([slow, *[{"prompt": "b", "max_tokens": 1}] * 100, *[{"prompt": 5}] * 100])
    in_flight, request_for = [], worker.request_for

    def counted(row, builder):
        in_flight.append(row.id + 1 - job.bytes.count(b"\n"))
        return request_for(row, builder)

    monkeypatch.setattr(worker, "request_for", counted)
    job("--max-batch-size", 2)
    assert (max(in_flight), job.bytes.count(b"\n")) == (32, 201)


def test_three_shards_give_the_records_of_one_process(job, tmp_path):
    job.write([*ROWS, {"id": 3, "prompt": "an id that another shard has"}, *many_rows(5)])
    whole = job.unbroken("--limit", 11).splitlines()
    for index in range(3):
        flags = ["--output", tmp_path / f"part{index}", "--shard", f"{index}/3"]
        job(*flags, "--limit", 4)
        assert f"done: {len(whole[index::3])} rows" in job(*flags, "--limit", 11).err
        assert (tmp_path / f"part{index}").read_bytes().splitlines() == whole[index::3]
    assert json.loads(whole[6])["error"]


@pytest.mark.parametrize(
    "flags",
    [
        "--encoding utf-8 --input-format csv --delimiter , --header-line 1 --id-column id",
        "--encoding utf-8-sig --prompt-column prompt",
        "--temperature 1 --top-k -1 --top-p 1 --row-settings --no-stop-loops --no-chat",
        "--dtype float32 --max-model-len 1024",
    ],
)
def test_a_default_that_is_spelled_out_continues_the_job_either_way(job, flags):
    job.call[-1] = job.folder / "in.csv"
    job.call[-1].write_text("id,prompt\na,Hi\nb,Ho\nc,Ha\n")
    job("--limit", 1)
    assert job("--limit", 2, *flags.split()).status == 0
    assert (job().status, job.bytes) == (0, job.unbroken())


@pytest.mark.parametrize("larger", [[], ["--max-tokens", 9], ["--max-tokens", "none"]])
def test_a_larger_max_tokens_runs_only_the_cut_rows_again(job, begun, larger):
    body = {"prompt": "Hi", "n": 2, "regex": "[a-z]{6}"}
    job.write([{"prompt": "a", "regex": "b"}, body, {"prompt": "c", "max_tokens": 2}, body])
    assert "2 failed, 3 cut" in job().err
    del job.call[4:6]
    begun.clear()
    assert (job(*larger).status, begun) == (0, [1, 3])
    begun.clear()
    assert (job(*larger).status, begun) == (0, [])
    assert (job.bytes, sorted(job.files())) == (
        job.unbroken(*larger),
        ["out.jsonl", "out.jsonl.job"],
    )


def test_a_larger_max_tokens_runs_cut_openai_rows_again(job):
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 2}
    job.write([{"custom_id": "a", "body": body}])
    job()
    job("--max-tokens", 9)
    assert job.bytes == job.unbroken("--max-tokens", 9)


def test_what_a_stopped_retry_wrote_under_a_smaller_max_tokens_is_not_kept(job):
    job("--max-tokens", 4)
    Path(f"{job.state}.retry").write_bytes(job.bytes)
    job("--max-tokens", 5)
    assert job.bytes == job.unbroken("--max-tokens", 5)


def test_a_chat_job_with_no_max_tokens_cannot_be_given_one(job):
    job.call[4:6] = ["--chat", "--max-model-len", 80]
    job("--limit", 1)
    assert "max_tokens was unlimited, and is now 128" in job("--max-tokens", 128).err


def test_a_job_goes_on_in_the_arithmetic_that_auto_first_meant(job, monkeypatch):
    expected = job.unbroken()
    job("--limit", 1)
    assert json.loads(job.state.read_text())["settings"]["dtype"] == "float32"
    monkeypatch.setattr(Checkpoint, "auto_dtype", lambda *_: "bfloat16")  # as on a GPU
    assert ("model cpu" in job().err, job.bytes) == (True, expected)


def test_a_job_keeps_the_date_on_which_it_began(job):
    dated = ["--chat-template", "{{ strftime_now('%d %b %Y') }}{{ messages[0].content }}"]
    before = str(date.today())
    job(*dated, "--limit", 1)
    assert before <= json.loads(job.state.read_text())["settings"]["chat_date"] <= str(date.today())
    job(*dated, "--limit", 1, "--chat-date", "2001-02-03", "--overwrite")
    job(*dated)
    assert job.bytes == job.unbroken(*dated, "--chat-date", "2001-02-03") != job.unbroken(*dated)


def test_a_max_tokens_that_the_cache_cannot_hold_replaces_no_text(job):
    job.write(ROWS[:1])
    job(*SMALL_CACHE)
    before = job.files()
    refused = job(*SMALL_CACHE, "--max-tokens", 500)
    assert (refused.status, "cannot grow so far" in refused.err, job.files()) == (2, True, before)
    assert job(*SMALL_CACHE, "--max-tokens", 20).status == 0


def as_version_1(job):
    state = json.loads(job.state.read_text())
    del state["settings"]["chat_date"]
    state["settings"]["row_settings"] = True
    job.state.write_text(json.dumps(state | {"version": 1}))


@pytest.mark.parametrize("flags", [["--template", "T: {prompt}", "--chat"], []])
def test_to_a_job_of_version_1_a_system_column_stays_data(job, flags):
    job.write([{"prompt": "a"}, {"prompt": "b", "system": "Linux", "tools": "saw"}])
    job(*flags, "--limit", 1)
    as_version_1(job)
    assert (job(*flags).status, job.bytes) == (0, job.unbroken(*flags, "--no-row-settings"))


@pytest.mark.parametrize("done", [1, 2])
def test_a_job_of_version_1_goes_on_unless_it_has_misread_a_second_header(job, done):
    job.call[-1] = job.folder / "in.csv"
    job.call[-1].write_text("prompt,team\na,x\nteam,prompt\ny,b\nz,c\n")
    job("--limit", done)
    as_version_1(job)
    again = job()
    assert (again.status, "line 3 of the input is a second header" in again.err) == (
        (0, False) if done == 1 else (2, True)
    )


@pytest.mark.parametrize(
    ("flags", "backend", "difference"),
    [
        ("--quantize int8", "transformers", 'model_backend was "cpu", and is now "transformers"'),
        ("--draft DRAFT --verify candidates", "reference", 'draft_quantize was "int8"'),
        ("--quantize int8", "cpu", None),
        ("--quantize int4", "cpu", None),
        ("--quantize none", "reference", None),
    ],
)
def test_a_backend_may_change_unless_it_quantizes_differently(
    job, draft, flags, backend, difference
):
    flags = [draft if each == "DRAFT" else each for each in flags.split()]
    job("--limit", 1, *flags)
    later = job("--limit", 2, "--model-backend", backend, *flags)
    assert (later.status, (difference or "done") in later.err) == (2 if difference else 0, True)
