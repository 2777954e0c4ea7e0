"""The commands, flags, defaults and exit statuses that the latest release documents in docs/reference.md."""

import re
from pathlib import Path

import pytest
from release_1 import CALIBRATION

BAD_INPUT = 2
TOO_FAR_FROM_FLOAT = 3

EVALUATION = "--eval=1 --eval-samples=1 --eval-seqlen=1 --text-column=1 --label-column=1 --encoding=1"
QUANTIZING = (
    "--scheme=1 --algorithm=1 --group-size=1 --w-group-size=1 --symmetric --rotate --include=1 --exclude=1 --calib=1 "
    "--calib-samples=1 --calib-seqlen=1 --static-activations --seed=1 --work-dir=1 --overwrite --no-verify "
    f"--subfolder=1 --adapter=1 --source=1 --device=1 --threads=1 --recipe=1 {EVALUATION}"
)
FLAGS = {
    "quantize": f"{QUANTIZING} --calib-dataset=1 --static-kv --observer=1 --max-drop=1 --max-size=1 --memory-budget=1 "
    "--w-bits=1",
    "qat": f"{QUANTIZING} --train=1 --train-samples=1 --seqlen=1 --epochs=1 --steps=1 --batch-size=1 --learning-rate=1 "
    "--lr=1 --no-distill --save-steps=1",
    "export": "--format=1 --work-dir=1 --overwrite --eval=1 --encoding=1",
    "eval": f"--reference=1 --adapter=1 {EVALUATION}",
    "generate": "--max-new-tokens=1 --temperature=1 --top-p=1 --seed=1 --system=1 --no-chat",
    "inspect": "--layers",
    "doctor": "",
}


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_takes_its_flags(cli, command):
    """The whole line is parsed before help is shown, so an unknown flag is an error even then."""
    assert "--json" in cli(command, *FLAGS[command].split(), "--help").out
    assert "--no-such-flag" in cli(command, "--no-such-flag=1", "--help", status=BAD_INPUT).err


@pytest.mark.parametrize(
    ("flag", "default"), [("--epochs", "1"), ("--batch-size", "16"), ("--lr", "2e-5"), ("--save-steps", "50")]
)
def test_a_default_of_qat(cli, flag, default):
    entries = re.split(r"\n(?=  -)", cli("qat", "--help").out)
    (entry,) = (" ".join(entry.split()) for entry in entries if f"{flag} " in entry)
    assert f"Default: {default}." in entry


def test_the_flags_of_lmdeploy_choose_the_scheme_and_so_the_folder(cli, root):
    flags = "--w-bits 4 --w-group-size 32 --calib-dataset data/calib.txt --no-verify --json"
    recipe = cli("quantize", "sources/llama", *flags.split()).json["recipe"]
    assert (recipe["scheme"], recipe["group_size"], recipe["calib"]) == ("w4a16", 32, "data/calib.txt")
    assert (root / "llama-w4a16/quantization.json").exists()


def test_a_recipe_file_holds_any_option_and_flags_win(cli, root):
    Path("recipe.yaml").write_text(
        "model: sources/llama\nscheme: w4a16+kvint8\nalgorithm: rtn\nbits: {v_proj: 8}\nwork-dir: out\n"
        "no-verify: true\nseed: 1\n"
    )
    recipe = cli("quantize", "--recipe", "recipe.yaml", "--seed", 2, "--json").json["recipe"]
    assert (recipe["scheme"], recipe["bits"], recipe["seed"]) == ("w4a16+kvint8", {"v_proj": 8}, 2)
    assert (root / "out/quantization.json").exists()


@pytest.mark.parametrize(
    "command",
    [
        "no-such-command",
        "quantize",
        "quantize sources/llama --scheme w9",
        "quantize sources/llama --work-dir results/static-scales",
        "quantize results/static-scales",
        "quantize sources/lcnet --scheme w8a8",
        "qat sources/lcnet",
        "eval sources/llama",
        "eval results/static-scales --reference sources/ernie",
        "export results/static-scales --format no-such-format",
        "generate results/static-scales",
        "generate results/encoder Hello",
        "inspect sources/llama",
    ],
)
def test_bad_input_ends_with_status_2(cli, root, command):
    assert "Error: " in cli(*command.split(), status=BAD_INPUT).err


def test_a_missed_budget_ends_with_status_3_and_writes_no_model(cli, root):
    command = f"quantize sources/llama {CALIBRATION} --max-size 1kB --work-dir out --json"
    assert "size" in cli(*command.split(), status=TOO_FAR_FROM_FLOAT).json
    assert not (root / "out").exists()
