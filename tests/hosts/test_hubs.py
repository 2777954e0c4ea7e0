"""Downloads, through the hubs' real clients, from a server on this machine that stands for each of them."""

import http.server
import socket
import sys
import threading
from types import SimpleNamespace

import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny

FAST = ("--algorithm", "rtn", "--no-verify")
NAME = "someone/tiny"


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    """Serves the files of `folder` by the last part of any address. `statuses` gives some of them another answer."""
    state = SimpleNamespace(folder=llama, statuses={})

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition("?")[0].rpartition("/")[2]
            path = state.folder / name
            status = state.statuses.get(name, 200 if path.is_file() else 404)
            if status is None:  # the connection breaks
                return b""
            content = path.read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", f'"{name}"')
            self.send_header("X-Repo-Commit", "0" * 40)
            if status == 401:
                self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    state.address = f"http://127.0.0.1:{server.server_port}"
    bos = sys.modules["paddlenlp.utils.download.bos_download"]
    monkeypatch.setattr(bos, "BOS_URL_TEMPLATE_WITHOUT_REVISION", state.address + "/{repo_id}/{filename}")
    monkeypatch.setattr(bos, "MODEL_HOME", str(tmp_path / "bos"))
    template = state.address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "huggingface"))
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    resolve = socket.getaddrinfo

    def only_this_machine(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"{host} was asked")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_this_machine)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield state
    server.shutdown()
    server.server_close()


def arguments(tmp_path, source, name=NAME, folder="out"):
    return ("quantize", name, "--source", source, *FAST, "--work-dir", tmp_path / folder)


@pytest.mark.parametrize("source", ["huggingface", "bos"])
def test_a_download_is_the_model(cli, hub, llama, tmp_path, source):
    cli(*arguments(tmp_path, source))
    cli("quantize", llama, *FAST, "--work-dir", tmp_path / "local")
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "local" / name).read_bytes()


def test_the_keyword_records_the_subfolder(hub, tmp_path):
    model = zoo.LlamaForCausalLM.from_pretrained(NAME, subfolder="inner", from_hf_hub=True, quantize="w8a16")
    model.save_pretrained(str(tmp_path / "out"))
    assert tiny.manifest(tmp_path / "out")["source"]["subfolder"] == "inner"


@pytest.mark.parametrize("source", ["huggingface", "bos"])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "model.safetensors", "config.json"])
@pytest.mark.parametrize("status", [503, 429])
def test_a_failing_hub_is_not_taken_for_an_absent_file(refused, hub, tmp_path, source, name, status):
    hub.statuses[name] = status
    message = refused(*arguments(tmp_path, source))
    assert name in message and str(status) in message
    assert not (tmp_path / "out").exists()


def test_a_connection_that_breaks_midway_is_an_error(refused, hub, tmp_path):
    hub.statuses["tokenizer_config.json"] = None
    assert "tokenizer_config.json" in refused(*arguments(tmp_path, "huggingface"))


def test_offline_the_cache_serves_unless_it_lacks_the_tokenizer(cli, refused, hub, tmp_path, monkeypatch):
    from huggingface_hub.utils import reset_sessions

    cli(*arguments(tmp_path, "huggingface"))
    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        reset_sessions()
        cli(*arguments(tmp_path, "huggingface", folder="offline"))
        next((tmp_path / "huggingface").glob("*/snapshots/*/tokenizer.json")).unlink()
        message = refused(*arguments(tmp_path, "huggingface", folder="third"))
    reset_sessions()
    assert (tmp_path / "offline" / "tokenizer.json").is_file()
    assert "cannot be reached" in message and "tokenizer" in message


@pytest.mark.parametrize("source", ["huggingface", "auto"])
def test_a_gated_model_asks_to_log_in(refused, hub, tmp_path, source):
    hub.statuses["config.json"] = 401
    message = refused(*arguments(tmp_path, source))
    assert "401" in message and "log in" in message and "HF_TOKEN" in message
    assert "is no local path" in message  # a hub answers a mistyped folder's name in the same way


def test_modelscope_is_called_as_it_takes_it(cli, refused, llama, tmp_path, monkeypatch, no_network):
    import inspect

    from modelscope.hub import errors, file_download

    signature = inspect.signature(file_download.model_file_download)
    failing = []

    def download(*args, **kwargs):
        name = signature.bind(*args, **kwargs).arguments["file_path"]
        if name in failing:
            raise RuntimeError("the hub is down")
        if not (llama / name).is_file():
            raise errors.NotExistError("no such file")
        return str(llama / name)

    monkeypatch.setattr(file_download, "model_file_download", download)
    cli(*arguments(tmp_path, "modelscope"))
    assert tiny.manifest(tmp_path / "out")["source"]["hub"] == "modelscope"
    failing.append("tokenizer.json")
    assert "the hub is down" in refused(*arguments(tmp_path, "modelscope", folder="second"))


def test_each_name_without_weights_is_refused_as_such(refused, tmp_path, no_network):
    for name in ("gpt2-small-en", "electra-small-generator", "ernie-gen-base-en", "gpt3-13B-en"):
        assert "has no weights to download" in refused(*arguments(tmp_path, "auto", name))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("uie-nano", zoo.UIE),
        ("utc-pico", zoo.UTC),
        ("rocketqa-nano-cross-encoder", zoo.ErnieForSequenceClassification),
        ("ernie-2.0-base-en-finetuned-squad", zoo.ErnieForQuestionAnswering),
        ("ernie-3.0-nano-zh", zoo.ErnieModel),
    ],
)
def test_a_built_in_name_keeps_its_head(cli, hub, tmp_path, monkeypatch, name, kind):
    labels = 2 if kind is zoo.ErnieForQuestionAnswering else 1
    model = tiny.build("ernie", kind, num_labels=labels)
    paddle.save(model.state_dict(), str(hub.folder / "weights.pdparams"))
    vocabulary = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]"]
    (hub.folder / "vocab.txt").write_text("\n".join(vocabulary))
    settings = {key: value for key, value in model.config.to_diff_dict().items() if "label" not in key}
    settings.pop("architectures", None)
    monkeypatch.setitem(zoo.ErnieModel.pretrained_init_configuration, name, settings)
    weights = zoo.ErnieModel.pretrained_resource_files_map["model_state"]
    monkeypatch.setitem(weights, name, f"{hub.address}/weights.pdparams")
    vocabularies = zoo.ErnieTokenizer.pretrained_resource_files_map["vocab_file"]
    monkeypatch.setitem(vocabularies, name, f"{hub.address}/vocab.txt")

    cli(*arguments(tmp_path, "auto", name))
    loaded = kind.from_pretrained(str(tmp_path / "out"))
    assert loaded.config.architectures == [kind.__name__]
    if kind is not zoo.UTC:  # which takes further inputs
        assert tiny.error(tiny.output(loaded), tiny.output(model)) < 0.1


def test_rarer_vocabularies_go_with_the_result(cli, llama, tmp_path):
    for name in ("spm.model", "qwen.tiktoken"):
        (llama / name).write_text(name)
    cli("quantize", llama, *FAST, "--work-dir", tmp_path / "out")
    assert [(tmp_path / "out" / name).read_text() for name in ("spm.model", "qwen.tiktoken")] == [
        "spm.model",
        "qwen.tiktoken",
    ]
