"""Models by name, from a hub of our own on the loopback."""

import hashlib
import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import HfApi, hf_hub_download, snapshot_download

from engine import LLM, SamplingParams
from engine.options.engine import EngineOptions
from engine.runtime.config import EngineConfig
from tests import tiny
from tests.adapters import tuned
from tests.modeling import gguf_models

COMMIT, STALE, OLDER = "1" * 40, "2" * 40, "3" * 40
SEEDED = SamplingParams(seed=1, max_tokens=9)


class Hub(BaseHTTPRequestHandler):
    """Every name has the server's folder, unless it has one of its own."""

    def do_GET(self):
        path, named = self.path.partition("?")[0], self.server.folders.items()
        folder = next((own for name, own in named if name in path), self.server.folder)
        stored = (each for each in folder.rglob("*") if each.is_file())
        files = {str(each.relative_to(folder)): each.read_bytes() for each in stored}
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        status, name = 200, path.partition("/resolve/")[2].partition("/")[2]
        served = OLDER if "/older" in path or OLDER in path else COMMIT
        headers = {"X-Repo-Commit": served}
        if self.server.is_down:
            self.close_connection = True
            return
        if "/unknown" in path:
            status, body, headers = 404, b"{}", {"X-Error-Code": "RevisionNotFound"}
        elif "private" in path or ("gated" in path and "/resolve/" in path):
            status, body = 401, b"{}"
            headers = {"X-Error-Code": "GatedRepo" if "gated" in path else "RepoNotFound"}
        elif ("/resolve/" in path and name not in files) or STALE in path:
            status, body, headers["X-Error-Code"] = 404, b"{}", "EntryNotFound"
        elif "/resolve/" in path:
            body, headers["ETag"] = files[name], tags[name]
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files
            ]
            body = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            commit = STALE if "mirrored" in path else served
            body = json.dumps({"id": "a/b", "sha": commit, "siblings": siblings}).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.folders, server.is_down = folder, {}, False
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        where = {
            "endpoint": f"http://127.0.0.1:{server.server_port}",
            "cache_dir": tmp_path / "cache",
        }
        for download in (hf_hub_download, snapshot_download):
            ours = partial(download, token=False, **where)
            monkeypatch.setattr(f"engine.modeling.hub.{download.__name__}", ours)
        api = HfApi(where["endpoint"], token=False)
        monkeypatch.setattr("engine.modeling.hub.model_info", api.model_info)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "cause"), [("a/gated", "it is gated"), ("a/private", "if it is private")]
)
def test_a_model_that_needs_a_login_says_how(name, cause):
    with pytest.raises(ValueError, match=f"{cause}.*hf auth login"):
        tiny.load(name)


def test_a_single_file_wins_over_a_stale_index(folder, plain):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert tiny.load("a/b").generate("Hi", SEEDED) == plain.generate("Hi", SEEDED)


def test_a_mirror_that_names_a_commit_which_it_lacks_still_serves_the_model(plain, tmp_path):
    assert tiny.load("a/mirrored").generate("Hi", SEEDED) == plain.generate("Hi", SEEDED)
    # Another program leaves one file of that commit.
    (part := tmp_path / "cache/models--a--mirrored/snapshots" / STALE).mkdir()
    shutil.copy(tmp_path / "model/config.json", part)
    assert tiny.load("a/mirrored").generate("Hi", SEEDED) == plain.generate("Hi", SEEDED)


def test_shards_load(folder, plain):
    (folder / "model.safetensors").unlink()
    tiny.model().save_pretrained(folder, max_shard_size="40KB")
    assert tiny.load("a/b").generate("Hi", SEEDED) == plain.generate("Hi", SEEDED)


def test_an_adapter_and_its_base_load_by_name(folder, tmp_path, hub):
    tuned(folder, adapter := tmp_path / "adapter", target_modules="all-linear")
    expected = tiny.load(adapter).generate("Hi", SEEDED)
    tiny.edit_config(adapter, "adapter_config.json", base_model_name_or_path="a/b")
    hub.folders["a/tuned"] = adapter
    for options in ({"model": "a/tuned"}, {"model": "a/b", "adapter": "a/tuned"}):
        both = EngineConfig(EngineOptions(**options)).target.revision()
        assert both == f"{COMMIT}+{COMMIT}"
        assert LLM(**options, revision=both).generate("Hi", SEEDED) == expected


def test_a_tokenizer_gets_the_repairs_that_transformers_makes_by_name(folder, plain, monkeypatch):
    # Later releases also look into the file, which would hide a name that was lost.
    sniff = "transformers.TokenizersBackend._tokenizer_json_has_byte_level"
    monkeypatch.setattr(sniff, lambda *_, **__: False, raising=False)
    tiny.edit_config(
        folder, "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", unk_token=None
    )
    llm = tiny.load("deepseek-ai/DeepSeek-R1-Distill-Llama-8B")
    assert llm.generate("a b c", SEEDED) == plain.generate("a b c", SEEDED)


@pytest.fixture
def gguf_repo(hub, tmp_path):
    """As publishers lay one out. Only the files that a test asks for are whole."""
    hub.folder = repo = tmp_path / "repo"
    (repo / "Q6_K").mkdir(parents=True)
    shutil.copy(gguf_models.path("llama"), repo / "b-Q8_0.gguf")
    for part in gguf_models.FOLDER.glob("llama_split*"):
        shutil.copy(part, repo / "Q6_K" / part.name.replace("llama_split", "b.q6_k"))
    for name in ("b-Q6_K_L", "b-Q4_K_M", "b-UD-Q4_K_M", "mmproj-b-Q8_0"):
        (repo / f"{name}.gguf").write_text(name)
    return repo


def target(name, **options):
    return EngineConfig(EngineOptions(model=name, device="cpu", **options)).target


def fetched(tmp_path):
    return sorted(each.name for each in (tmp_path / "cache").rglob("*.gguf"))


@pytest.mark.usefixtures("gguf_repo")
@pytest.mark.parametrize("repo", ["a/b", "a/mirrored"])
def test_a_tag_fetches_its_gguf_file_or_parts_alone(tmp_path, repo):
    expected = tiny.load(str(gguf_models.path("llama"))).generate("Hi", SEEDED)
    assert tiny.load(f"{repo}:q8_0").generate("Hi", SEEDED) == expected
    assert fetched(tmp_path) == ["b-Q8_0.gguf"]
    split = target(f"{repo}:Q6_K")
    assert (split.name, split.revision()) == (f"{repo}:Q6_K", COMMIT)
    assert fetched(tmp_path)[1:] == [f"b.q6_k-0000{n}-of-00003.gguf" for n in (1, 2, 3)]


@pytest.mark.usefixtures("gguf_repo")
def test_a_gguf_file_comes_from_the_cache_when_the_hub_is_down(hub):
    assert target("a/b:Q8_0").revision() == COMMIT
    assert target("a/b:Q6_K", revision="older").revision() == OLDER
    hub.is_down = True
    assert target("a/b:Q8_0").revision() == COMMIT
    for revision in ("older", OLDER):
        assert target("a/b:Q6_K", revision=revision).revision() == OLDER
    with pytest.raises(ValueError, match=r"out of reach.*tagged Q6_K, only b-Q8_0.gguf$"):
        target("a/b:Q6_K")
    with pytest.raises(ValueError, match="the hub did not provide it"):
        target("a/other:Q8_0")


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("a/b", None, "choose one as a/b:TAG from Q6_K/b.q6_k-00001-of-00003.gguf, b-Q4_K_M.gguf"),
        ("a/b:Q5_0", None, "no GGUF file tagged Q5_0, only .*b-Q8_0.gguf, b-UD-Q4_K_M.gguf$"),
        ("a/b:Q4_K_M", None, "several GGUF files tagged Q4_K_M.*: b-Q4_K_M.gguf, b-UD-Q4_K_M.gguf"),
        ("a/b:Q8_0", "unknown", "did not provide it at revision unknown"),
        ("a/gated:Q8_0", None, "it is gated"),
        ("a/private:Q8_0", None, "if it is private"),
    ],
)
def test_a_name_that_gives_no_one_gguf_file_says_why(
    gguf_repo, folder, tmp_path, name, revision, cause
):
    for _ in range(2):
        with pytest.raises(ValueError, match=cause):
            target(name, revision=revision)
        assert not fetched(tmp_path)
        shutil.copy(folder / "config.json", gguf_repo)  # as some publishers add
        shutil.rmtree(tmp_path / "cache/models--a--b", ignore_errors=True)


def test_with_no_tag_safetensors_win_over_gguf(folder):
    shutil.copy(gguf_models.path("llama"), folder / "b-Q8_0.gguf")
    assert not target("a/b").is_gguf
    assert target("a/b:Q8_0").is_gguf
