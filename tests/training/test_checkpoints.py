"""A model that was saved in training, and one that `convert` has finished."""

import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny
import tiny_tasks

import paddle_quant_plugin as pq


@pytest.fixture(params=["ernie", "llama"])
def trained(request, tmp_path):
    """The converted model's outputs. Its checkpoint lies in `checkpoint`."""
    student = pq.prepare_qat(tiny.build(request.param), "w4a16", group_size=16, distill=True)
    optimizer = paddle.optimizer.Adam(1e-2, parameters=student.parameters())
    for _ in range(5):
        student(tiny.ids())[0].backward()
        optimizer.step()
        optimizer.clear_grad()
    tiny.save(student, tmp_path / "checkpoint")
    return type(student), tiny.output(pq.convert(student))


def test_a_checkpoint_is_finished_as_convert_would(cli, refused, trained, tmp_path):
    kind, expected = trained
    report = cli("quantize", tmp_path / "checkpoint", "--work-dir", tmp_path / "out", "--json").json
    assert (report["recipe"]["scheme"], report["recipe"]["algorithm"]) == ("w4a16", "rtn, then QAT")
    assert tiny.error(tiny.output(kind.from_pretrained(str(tmp_path / "out"))), expected) < 1e-4
    assert (
        tiny.error(tiny.output(kind.from_pretrained(str(tmp_path / "checkpoint"), quantize="w4a16")), expected) < 1e-4
    )
    assert "trained with scheme w4a16" in refused("quantize", tmp_path / "checkpoint", "--scheme", "w8a8")


@pytest.mark.parametrize("finish", [pq.quantize, lambda *args, **options: pq.convert(pq.prepare_qat(*args, **options))])
def test_the_tokenizer_that_was_given_is_saved(finish, tmp_path):
    tokenizer = tiny_tasks.save_tokenizer(tmp_path / "tokenizer")
    finish(tiny.build("ernie"), "w8a16", tokenizer=tokenizer).save_pretrained(str(tmp_path / "out"))
    assert zoo.AutoTokenizer.from_pretrained(str(tmp_path / "out"))("北京") == tokenizer("北京")
