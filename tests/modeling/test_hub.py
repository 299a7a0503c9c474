"""Models by name, from a hub of our own on the loopback."""

import hashlib
import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from engine import LLM, SamplingParams
from engine.options.engine import EngineOptions
from engine.runtime.config import EngineConfig
from tests import tiny
from tests.adapters import tuned

COMMIT, STALE = "1" * 40, "2" * 40
SEEDED = SamplingParams(seed=1, max_tokens=9)


class Hub(BaseHTTPRequestHandler):
    """Every name has the server's folder, unless it has one of its own."""

    def do_GET(self):
        path, named = self.path.partition("?")[0], self.server.folders.items()
        folder = next((own for name, own in named if name in path), self.server.folder)
        files = {each.name: each.read_bytes() for each in folder.iterdir()}
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        status, headers, name = 200, {"X-Repo-Commit": COMMIT}, path.rpartition("/")[2]
        if "private" in path or ("gated" in path and "/resolve/" in path):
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
            commit = STALE if "mirrored" in path else COMMIT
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
        server.folder, server.folders = folder, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        where = {
            "endpoint": f"http://127.0.0.1:{server.server_port}",
            "cache_dir": tmp_path / "cache",
        }
        for download in (hf_hub_download, snapshot_download):
            ours = partial(download, token=False, **where)
            monkeypatch.setattr(f"engine.modeling.hub.{download.__name__}", ours)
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
