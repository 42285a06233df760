"""Tests which files are downloaded. ModelScope's real client talks to a stand-in on loopback."""

import hashlib
import json
import shutil
import socket
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlparse

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from tests.convert.hub_models import build
from tests.helpers import assert_same_weights
from transformer import UserError, load_config
from transformer.convert.huggingface.reading import read_hub_architecture
from transformer.convert.open_model import open_any_model
from transformer.utils import hub


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    """Return a folder with the repositories owner/both, owner/pickled and owner/adapter."""
    root = tmp_path_factory.mktemp("repositories")
    (root / "owner/adapter").mkdir(parents=True)
    both = build("gpt2", root / "owner/both")
    torch.save(safetensors.torch.load_file(both / "model.safetensors"), both / "pytorch_model.bin")
    for name in ("modeling.py", "training_args.bin"):
        (both / name).write_text("raise SystemExit")
    shutil.copytree(both, root / "owner/pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "revision": "v2"}
    (root / "owner/adapter/adapter_config.json").write_text(
        json.dumps({**config, "base_model_name_or_path": "owner/pickled"})
    )
    module = "base_model.model.transformer.h.0.attn.c_proj"
    matrices = {
        f"{module}.lora_A.weight": np.ones((1, 32), "f"),
        f"{module}.lora_B.weight": np.ones((32, 1), "f"),
    }
    safetensors.numpy.save_file(matrices, root / "owner/adapter/adapter_model.safetensors")
    return root


def use_huggingface(repositories, cache, monkeypatch, downloads):
    def snapshot_download(name, revision, allow_patterns):
        (cache / name).mkdir(parents=True, exist_ok=True)
        for path in (repositories / name).iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache / name)
                downloads.append((name, revision, path.name))
        return cache / name

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)


class ModelScopeStandIn(BaseHTTPRequestHandler):
    """Answers the two requests of a download: for the list of files, and for one file."""

    def do_GET(self):
        url = urlparse(self.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        name, _, route = url.path.removeprefix("/api/v1/models/").partition("/repo")
        folder = self.server.repositories / name.strip("/")
        if not folder.is_dir():
            self.send_error(404)
            return
        if route == "/files":
            files = [
                {
                    "Path": path.name,
                    "Type": "blob",
                    "Size": path.stat().st_size,
                    "Sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
                }
                for path in folder.iterdir()
            ]
            body = json.dumps({"Code": 200, "Success": True, "Data": {"Files": files}}).encode()
        else:
            body = (folder / query["FilePath"]).read_bytes()
            self.server.downloads.append((name, query["Revision"], query["FilePath"]))
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def use_modelscope(server, cache, monkeypatch):
    resolve = socket.getaddrinfo

    def resolve_only_the_stand_in(host, port, *arguments, **options):
        assert (host, port) == server.server_address
        return resolve(host, port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_only_the_stand_in)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
    for variable in ("MODELSCOPE_CACHE", "MODELSCOPE_HOME"):
        monkeypatch.setenv(variable, str(cache))


@pytest.fixture(scope="module")
def server(repositories):
    """ModelScope's client keeps its first endpoint, so all tests use one stand-in."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ModelScopeStandIn) as server:
        server.repositories = repositories
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["", pytest.param("modelscope:", marks=pytest.mark.slow)])
def chosen_hub(request, repositories, server, tmp_path, monkeypatch):
    """Return the prefix of a hub's names, and a list of its (name, revision, file) downloads."""
    downloads = []
    hub.download.cache_clear()
    request.addfinalizer(hub.download.cache_clear)
    if request.param:
        server.downloads = downloads
        use_modelscope(server, tmp_path, monkeypatch)
    else:
        use_huggingface(repositories, tmp_path, monkeypatch, downloads)
    return request.param, downloads


def test_a_pickle_is_downloaded_only_if_it_is_needed(chosen_hub, repositories, capsys):
    prefix, downloads = chosen_hub
    expected = dict(open_any_model(repositories / "owner/both").read_weights())
    for name, weights_file in (("both", "model.safetensors"), ("pickled", "pytorch_model.bin")):
        downloads.clear()
        assert_same_weights(dict(open_any_model(f"{prefix}owner/{name}").read_weights()), expected)
        files = {file for _, _, file in downloads if not file.endswith((".json", ".txt"))}
        assert files == {weights_file}
    assert not capsys.readouterr().out


def test_the_base_model_of_an_adapter_comes_from_the_same_hub(chosen_hub, repositories):
    prefix, downloads = chosen_hub
    assert read_hub_architecture(f"{prefix}owner/adapter@v1").heads == 2
    assert all(file.endswith(".json") for _, _, file in downloads)
    adapted = open_any_model(f"{prefix}owner/adapter@v1").read_weights()
    assert {entry[:2] for entry in downloads} == {("owner/adapter", "v1"), ("owner/pickled", "v2")}
    name = "decoder.layers.0.self_attention.output.weight"
    original = open_any_model(repositories / "owner/both").read_weights()[name]
    np.testing.assert_allclose(adapted[name], original + 2)


def test_a_name_stays_a_name_in_a_config_and_in_an_error(chosen_hub):
    name = f"{chosen_hub[0]}nobody/nothing"
    assert load_config("base.yaml", [f"finetune.model={name}"]).finetune.model == name
    with pytest.raises(UserError, match=f"{name} .*Check the name"):
        open_any_model(name)
