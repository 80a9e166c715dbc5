"""The manual's Python runs, among the files that its reader has made by then."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedfare.cli.init import STARTER
from tests.manual.pages import blocks
from tests.sdk.devices import Federation
from tests.training import random_clients, train

ADDRESS = re.compile(r'https?://[^"]+')
ALONE = [block for block in blocks("python") if not ADDRESS.search(block.values[0])]
WITH_A_SERVER = [block for block in blocks("python") if ADDRESS.search(block.values[0])]


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    (folder / "job.yaml").write_text(STARTER)
    starter = {"model": {"hidden": [200, 200]}, "stop": {"rounds": 1}}
    train(folder / "runs/digits", **starter)
    train(folder / "runs/small", **starter, compression={"download": {"bits": 8}})
    return folder


@pytest.mark.parametrize("code", ALONE)
def test_a_snippet_raises_nothing(code, readers_folder, monkeypatch):
    monkeypatch.chdir(readers_folder)
    exec(code, {})


@pytest.mark.parametrize("code", WITH_A_SERVER)
def test_a_devices_snippet_gets_the_model(code, tmp_path, monkeypatch, capsys):
    federation, scope = Federation(tmp_path, random_clients([6, 6]), real=1), {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDFARE_TOKEN", federation.keyring.token(1))
    Path("1.npz").rename("mine.npz")
    code = ADDRESS.sub(f"http://127.0.0.1:{federation.port}", code)
    federation.device = lambda number: SimpleNamespace(
        run=lambda: exec(code, scope), stop=lambda: scope["device"].stop()
    )
    trained, _ = federation.train()
    assert Path(capsys.readouterr().out.strip()).read_bytes() == trained.model_bytes
