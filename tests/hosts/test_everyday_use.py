"""A Trainer's checkpoints, and the files that go with a model."""

import json

import paddle
import paddlenlp.transformers as zoo
import tiny
import tokenizers
from paddlenlp.trainer import Trainer, TrainingArguments

from paddle_quant_plugin.importers.tokenizer import Tokenizer, load_from_vocabulary

QUICK = "--scheme", "w8a16", "--algorithm", "rtn", "--no-verify"


def test_a_trainer_checkpoint_gives_the_tuned_model(cli, refused, tmp_path):
    model, rows = tiny.build("ernie"), [{"input_ids": each, "labels": 1} for each in tiny.ids(8).numpy()]
    settings = {"max_steps": 10, "save_steps": 5, "learning_rate": 1e-2, "device": "cpu", "report_to": ["none"]}
    arguments = TrainingArguments(str(tmp_path / "run"), disable_tqdm=True, **settings)
    Trainer(model, args=arguments, train_dataset=paddle.io.Subset(rows, range(8))).train()
    model.eval()
    assert "checkpoint-10." in refused("quantize", tmp_path / "run", "--work-dir", tmp_path / "out")
    cli("quantize", tmp_path / "run/checkpoint-10", *QUICK, "--work-dir", tmp_path / "out")
    assert tiny.error(tiny.output(type(model).from_pretrained(str(tmp_path / "out"))), tiny.output(model)) < 0.02


def test_a_result_keeps_every_companion_and_no_other_model(cli, tmp_path, caplog):
    source = tiny.save(tiny.build("bert", zoo.BertModel), tmp_path / "float")
    modules = [{"path": "", "type": "models.Transformer"}, {"path": "1_Pooling", "type": "models.Pooling"}]
    modules.append({"path": "2_Dense", "type": "models.Dense"})
    kept = {
        "modules.json": json.dumps(modules),
        "1_Pooling/config.json": '{"pooling_mode_mean_tokens": true}',
        "2_Dense/model.safetensors": "small weights of its own",
        "README.md": "a model card",
        "LICENSE.txt": "a licence",
    }
    left = ["onnx/model.onnx", "static/inference.json", "optimizer.pdopt", "pytorch_model.bin", ".cache_info"]
    for name, text in (kept | dict.fromkeys(left, "x")).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)

    out = tmp_path / "out"
    cli("quantize", source, *QUICK, "--work-dir", out)
    zoo.AutoModel.from_pretrained(str(out)).save_pretrained(str(tmp_path / "again"))
    for folder in (out, tmp_path / "again"):
        assert {name: (folder / name).read_text() for name in kept} == kept
        assert not any((folder / name).exists() for name in left)
    assert "has changed" not in caplog.text
    (out / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    zoo.AutoModel.from_pretrained(str(out))
    assert "1_Pooling/config.json has changed" in caplog.text

    (out / "1_Pooling/notes.txt").write_text("the user's")
    cli("quantize", tiny.save(tiny.build("bert"), tmp_path / "other"), *QUICK, "--work-dir", out, "--overwrite")
    assert [name for name in kept if (out / name).exists()] == [] and not (out / "2_Dense").exists()
    assert (out / "1_Pooling/notes.txt").read_text() == "the user's"


def test_a_work_dirs_own_readme_wins_over_the_sources(cli, llama, tmp_path):
    (llama / "README.md").write_text("the source's")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("the user's")
    cli("quantize", llama, *QUICK, "--work-dir", tmp_path / "out", "--overwrite")
    assert (tmp_path / "out/README.md").read_text() == "the user's"


def test_a_loaded_tokenizer_gives_its_chat_template_the_special_tokens(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n<s>\n</s>\nhi")
    loaded = zoo.BertTokenizer(str(tmp_path / "vocab.txt"), bos_token="<s>", eos_token="</s>")
    loaded.init_chat_template("{{ bos_token }}{% for each in messages %}{{ each.content + eos_token }}{% endfor %}")
    assert Tokenizer(host=loaded).render_chat([{"role": "user", "content": "hi"}]) == "<s>hi</s>"


def test_a_tokenizer_without_its_class_keeps_its_length_and_its_side(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na")
    (tmp_path / "tokenizer_config.json").write_text('{"max_len": 4, "padding_side": "left"}')
    encoded = load_from_vocabulary(tmp_path)(["a a a a", "a"], truncation=True, padding=True)
    assert encoded["input_ids"] == [[2, 5, 5, 3], [0, 2, 5, 3]]


def test_a_results_tokenizer_pads_though_its_files_name_no_special_token(cli, tmp_path):
    source = tiny.save(tiny.build("bert"), tmp_path / "source", tokenizer=False)
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocabulary = {token: number for number, token in enumerate([*special, "a", "b"])}
    fast = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary))
    fast.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    fast.add_special_tokens(special)
    fast.save(str(source / "tokenizer.json"))
    cli("quantize", source, *QUICK, "--work-dir", tmp_path / "out")
    tokenizer = zoo.AutoTokenizer.from_pretrained(str(tmp_path / "out"))
    assert tokenizer(["a b a", "b"], padding=True)["input_ids"] == [[5, 6, 5], [6, 0, 0]]
