"""Taskflow, Trainer checkpoints and LoRA."""

import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny
from paddlenlp import Taskflow
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import Trainer, TrainingArguments

import paddle_quant_plugin as pq

QUICK = "--scheme", "w8a16", "--algorithm", "rtn", "--no-verify"


@pytest.mark.parametrize(
    ("task", "options"), [("text_classification", {"mode": "finetune"}), ("information_extraction", {"schema": ["a"]})]
)
def test_taskflow_refuses_a_quantized_folder_and_leaves_it_alone(tmp_path, no_network, task, options):
    pq.quantize(tiny.build("ernie")).save_pretrained(tmp_path)
    before = tiny.snapshot(tmp_path)
    with pytest.raises(pq.QuantizationError, match="from_pretrained"):
        Taskflow(task, task_path=str(tmp_path), **options)
    assert tiny.snapshot(tmp_path) == before


def test_a_trainer_checkpoint_gives_the_tuned_model(cli, refused, tmp_path):
    model, rows = tiny.build("ernie"), [{"input_ids": each, "labels": 1} for each in tiny.ids(8).numpy()]
    settings = {"max_steps": 10, "save_steps": 5, "learning_rate": 1e-2, "device": "cpu", "report_to": ["none"]}
    arguments = TrainingArguments(str(tmp_path / "run"), disable_tqdm=True, **settings)
    Trainer(model, args=arguments, train_dataset=paddle.io.Subset(rows, range(8))).train()
    model.eval()
    assert "checkpoint-10." in refused("quantize", tmp_path / "run", "--work-dir", tmp_path / "out")
    cli("quantize", tmp_path / "run/checkpoint-10", *QUICK, "--work-dir", tmp_path / "out")
    assert tiny.error(tiny.output(type(model).from_pretrained(str(tmp_path / "out"))), tiny.output(model)) < 0.02


def test_an_adapter_is_refused_until_it_is_merged(cli, refused, tmp_path):
    lora = LoRAModel(tiny.build("llama"), LoRAConfig(target_modules=[".*q_proj", ".*down_proj"], r=4, dtype="float32"))
    for name, parameter in lora.named_parameters():
        if "lora_B" in name:
            parameter.set_value(
                0.3 * paddle.sin(paddle.arange(parameter.size, dtype="float32")).reshape(parameter.shape)
            )
    lora.eval()
    expected, out = tiny.output(lora), tmp_path / "out"
    assert tiny.error(tiny.output(tiny.build("llama")), expected) > 0.3
    lora.save_pretrained(str(tmp_path / "adapter"))
    tiny.save(lora.model, tmp_path / "unmerged")
    for folder in ("adapter", "unmerged"):
        assert "lora.merge()" in refused("quantize", tmp_path / folder, *QUICK, "--work-dir", out)
    with pytest.raises(pq.QuantizationError, match="Merge the adapter"):
        pq.quantize(lora)
    lora = LoRAModel.from_pretrained(tiny.build("llama"), str(tmp_path / "adapter"))
    lora.merge()
    lora.restore_original_model().save_pretrained(str(tmp_path / "merged"))
    cli("quantize", tmp_path / "merged", *QUICK, "--work-dir", out)
    assert tiny.error(tiny.output(zoo.AutoModelForCausalLM.from_pretrained(str(out))), expected) < 0.04
