"""The job's side of Ray, against a stand-in whose workers die or stall at every kind of moment."""

import random
from contextlib import suppress
from types import SimpleNamespace

import pytest
import ray

from engine import SamplingParams
from engine.batch.ray import cluster
from engine.batch.row import InputRow
from engine.errors import InputError
from engine.options.engine import EngineOptions
from engine.outputs import Stats

pytestmark = pytest.mark.filterwarnings("ignore:a Ray worker died")

ROWS = [InputRow(f"line {number}", number, SamplingParams()) for number in range(300)]
LINES = [b"%d" % row.id for row in ROWS]


class Call:
    def __init__(self, actor, job):
        self.actor, self.job = actor, job


class FakeRay:
    """Its actors get `places` CPUs in turn, and answer in any order."""

    exceptions = ray.exceptions

    def __init__(self, monkeypatch, seed=0, dies=lambda call: False, places=2):
        monkeypatch.setattr(cluster, "ray", self)
        self.rng, self.dies, self.places = random.Random(seed), dies, places
        self.actors, self.deaths, self.timeouts = [], 0, 0

    def nodes(self):
        return [{"Alive": True, "Resources": {"CPU": 2}}]

    def remote(self, _):
        return SimpleNamespace(options=lambda **_: SimpleNamespace(remote=self._new_actor))

    def _new_actor(self):
        actor = type("Actor", (), {})()
        actor.run = actor.ping = SimpleNamespace(remote=lambda _=None, job=(): Call(actor, job))
        self.actors.append(actor)
        return actor

    def wait(self, calls, timeout):
        ready = [call for call in calls if call.actor in self.actors[: self.places]]
        if not ready:
            self.timeouts += 1
            assert self.timeouts < 9, "the job hangs"
        return self.rng.sample(ready, min(1, len(ready))), []

    def get(self, call):
        if self.dies(call):
            self.deaths += 1
            raise ray.exceptions.ActorDiedError
        return [b"%d" % row.id for row in call.job], Stats("cpu", "cpu"), []

    def kill(self, actor):
        with suppress(ValueError):
            self.actors.remove(actor)


def lines(rows=ROWS):
    return cluster.Cluster(EngineOptions(model="m", max_batch_size=1), 2).records(rows)


@pytest.mark.parametrize("places", [1, 2])
def test_a_job_outlives_30_deaths_with_any_room_for_a_worker(monkeypatch, places):
    deaths = 0
    for seed in range(10):
        fake = FakeRay(monkeypatch, seed, places=places)
        fake.dies = lambda _, rng=fake.rng: rng.random() < 0.1
        assert list(lines()) == LINES
        deaths += fake.deaths
    assert deaths > 30


def test_rows_are_read_only_four_chunks_a_worker_ahead(monkeypatch):
    FakeRay(monkeypatch)
    read = []
    for done, _ in enumerate(lines(read.append(row) or row for row in ROWS)):
        assert len(read) - done <= 2 * 4 * 4
    assert len(read) == len(ROWS)


@pytest.mark.parametrize(
    ("dies", "when"),
    [
        (
            lambda call: ROWS[9] in call.job,
            "on the rows from line 8",
        ),
        (lambda call: True, "as it started"),
    ],
)
def test_what_kills_every_worker_ends_the_job_with_its_place(monkeypatch, dies, when):
    FakeRay(monkeypatch, dies=dies)
    with pytest.raises(InputError, match=f"died 5 times {when}"):
        list(lines())


def test_a_job_that_can_make_no_progress_says_so(monkeypatch):
    FakeRay(monkeypatch, places=0)
    with pytest.raises(RuntimeWarning, match=r"no progress .* no room for a worker \(num_cpus 1\)"):
        list(lines())


@pytest.mark.parametrize("name", ["auto", "none", "ngram", "self", "mtp"])
def test_a_drafts_special_name_is_no_path_even_beside_such_a_folder(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    assert cluster._whole_paths(EngineOptions(draft=name)) == {}
    assert cluster._whole_paths(EngineOptions(draft=f"./{name}")) == {"draft": f"{tmp_path}/{name}"}


def test_workers_get_whole_paths_to_gguf_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.gguf").touch()
    (tmp_path / "drafts").mkdir()
    options = EngineOptions(model="a.gguf", draft="drafts:Q4_0", tokenizer="org/repo")
    whole = {"model": f"{tmp_path}/a.gguf", "draft": f"{tmp_path}/drafts:Q4_0"}
    assert cluster._whole_paths(options) == whole
