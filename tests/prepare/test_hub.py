"""``hf://`` sources, fetched by the real `huggingface_hub` from a hub that the test serves."""

import functools
import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub
import numpy as np
import pytest

import aioqnn
from aioqnn._prepare.hub import MAIN_MODEL, Address, address_of, fetch_model, local_folder
from aioqnn.cli.app import invoke
from aioqnn.generate._folders import find_model
from tests.generate import bundles, exports
from tests.support import models

COMMIT = "5e" * 20


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, unquote(urlsplit(self.path).path)
        name = path.partition("/resolve/")[2].partition("/")[2]
        if "/org/model/" not in path:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            tree = [{"type": "file", "path": one, "size": 1, "oid": COMMIT} for one in files]
            self.answer(200, json.dumps(tree).encode(), {})
        elif name in files:
            self.server.asked.add(name)
            self.answer(200, files[name], {"ETag": hashlib.sha256(files[name]).hexdigest()})
        else:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for item in {**headers, "X-Repo-Commit": COMMIT, "Content-Length": len(body)}.items():
            self.send_header(*item)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.model = models.matmul(
        tmp_path / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0
    )
    server.asked = set()
    server.files = {
        f"onnx/{one}": (tmp_path / one).read_bytes() for one in ("model.onnx", "weights")
    }
    server.files |= dict.fromkeys(["config.json", "pool/config.json", "model.safetensors"], b"{}")
    server.files |= dict.fromkeys(["onnx/model_q4.onnx", "two/a.onnx", "two/b.onnx"], b"junk")
    where = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
    for name in ("hf_hub_download", "snapshot_download"):
        real = getattr(huggingface_hub, name)
        local = functools.partial(real, cache_dir=tmp_path / "hub", **where)
        monkeypatch.setattr(huggingface_hub, name, local)
    listing = huggingface_hub.HfApi(**where).list_repo_files
    monkeypatch.setattr(huggingface_hub, "list_repo_files", listing)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield server
        server.shutdown()


async def test_a_model_runs_and_only_its_files_are_fetched(hub):
    x = hub.model.sample()["x"]
    async with aioqnn.open_graph("hf://org/model/onnx/model.onnx", fallback=None) as graph:
        y = (await graph.execute(x))["y"]
    np.testing.assert_allclose(y, x @ hub.model.weights["w"], atol=0.02)
    assert hub.asked == {"onnx/model.onnx", "onnx/weights"}


@pytest.mark.parametrize("source", ["hf://org/model", "hf://org/model@main/onnx/"])
def test_a_folder_stands_for_its_main_model(hub, source):
    assert fetch_model(address_of(source)).read_bytes() == hub.files["onnx/model.onnx"]
    assert hub.asked == {"onnx/model.onnx", "onnx/weights"}


def test_commands_take_an_address(hub, capsys):
    assert not invoke(["inspect", "hf://org/model/onnx/model.onnx", "--json"])
    assert '"x"' in capsys.readouterr().out


def test_a_folder_is_fetched_by_patterns_and_then_opens_with_no_network(hub, monkeypatch):
    wanted = ["*.json", "absent.txt", (*MAIN_MODEL, "onnx/*.onnx")]
    folder = local_folder("hf://org/model", wanted)
    assert hub.asked == {"config.json", "onnx/model.onnx", "onnx/weights"}
    assert all((folder / name).read_bytes() == hub.files[name] for name in hub.asked)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    assert local_folder("hf://org/model", wanted) == folder
    assert not hub.asked


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf://model", "not of the form"),
        ("hf://org/model/../x.onnx", "not of the form"),
        ("hf://org/other/model.onnx", "is not on the hub"),
        ("hf://org/other", "is not on the hub"),
        ("hf://org/model/absent.onnx", "hf://org/model/absent.onnx does not exist"),
        ("hf://org/model/absent", "does not exist"),
        ("hf://org/model/two", r"several models.*a\.onnx"),
    ],
)
async def test_a_wrong_address_says_what_is_wrong(hub, source, message):
    with pytest.raises(aioqnn.QnnError, match=message):
        await aioqnn.inspect(source)


def publish(hub, folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    hub.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_a_language_model_comes_with_every_file_that_it_names(hub, tmp_path):
    (folder := tmp_path / "bundle").mkdir()
    for name in ("part_1_of_3.bin", "table.raw", "unused.raw"):
        (folder / name).write_text(name)
    publish(hub, bundles.configure(folder, embedding={"lut-path": "C:/models/table.raw"}))
    find_model("hf://org/model")
    assert hub.asked == {"genie_config.json", "part_1_of_3.bin", "table.raw"}


def test_an_export_is_found_and_a_model_for_pytorch_is_told_how_to_export(hub, tmp_path):
    (folder := tmp_path / "export").mkdir()
    publish(hub, exports.write(folder, external=True))
    everything, hub.files = hub.files, {"config.json": hub.files["config.json"]}
    with pytest.raises(aioqnn.ModelError, match="export onnx --model org/model --task text-gen"):
        find_model("hf://org/model")
    hub.files = everything
    assert find_model("hf://org/model").path.read_bytes() == everything["model.onnx"]
    assert hub.asked == {*everything}


def test_an_address_survives_being_made_a_path_on_windows():
    assert address_of(r"hf:\org\model@refs%2Fpr%2F1\a\b") == Address(
        "org/model", "refs/pr/1", "a/b"
    )
