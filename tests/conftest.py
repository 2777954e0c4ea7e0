import json
import os
import shutil
from types import SimpleNamespace

import pytest

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK="True")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["PADDLE_PDX_LOCAL_FONT_FILE_PATH"] = __file__  # or PaddleX downloads a font; the tests draw nothing
pytest.register_assert_rewrite("tiny")
pytest_plugins = ["economies", "without_opencv"]


@pytest.fixture
def cli(capfd):
    """Runs `paddle-quant` in this process."""
    from paddle_quant_plugin.cli.app import main

    def run(*arguments, status=0):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(each) for each in arguments])
        out, err = capfd.readouterr()
        assert (ended.value.code or 0) == status, err
        return SimpleNamespace(out=out, err=err, json=json.loads(out) if "--json" in arguments and out else None)

    return run


@pytest.fixture
def refused(cli):
    """Expects bad input, and returns its one message."""

    def run(*arguments):
        (message,) = (line for line in cli(*arguments, status=2).err.splitlines() if line.startswith("Error: "))
        return message

    return run


@pytest.fixture
def llama(tmp_path):
    import tiny

    return tiny.save(tiny.build("llama"), tmp_path / "llama")


@pytest.fixture(scope="session")
def _stand_ins(tmp_path_factory):
    import stand_ins

    return stand_ins.write_all(tmp_path_factory.mktemp("stand_ins"))


@pytest.fixture
def official_models(_stand_ins, no_network, tmp_path, monkeypatch):
    """The folder of PaddleX's downloads, in which each default model has a stand-in. The cache is the test's own."""
    from paddlex.inference.utils.official_models import official_models

    folder = shutil.copytree(_stand_ins, tmp_path / "official_models")
    monkeypatch.setattr(official_models, "_save_dir", folder)
    monkeypatch.setenv("PADDLE_QUANT_CACHE", str(tmp_path / "cache"))
    return folder


@pytest.fixture
def no_network(monkeypatch):
    import socket

    def refuse(*args, **kwargs):
        raise AssertionError("the network was used")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
