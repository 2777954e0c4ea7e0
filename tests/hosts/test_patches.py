"""The table of patches, against the real hosts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import tiny_documents
import tiny_ocr
import tiny_tasks
import yaml
from paddlenlp.transformers import UIE

from paddle_quant_plugin.hosts.patches import FEATURES


def with_dependents(feature):
    return [feature.name, *(name for each in FEATURES if each.needs is feature for name in with_dependents(each))]


def test_a_renamed_target_loses_its_feature_alone_and_asking_for_that_raises(llama, tmp_path):
    (tmp_path / "ocr.yaml").write_text(yaml.safe_dump(tiny_ocr.write(tmp_path)))
    folders = llama, tiny_tasks.save(UIE, tmp_path / "uie"), tiny_documents.write(tmp_path / "vl", tiny_documents.VL)
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("renamed_targets.py"), *folders, tmp_path / "ocr.yaml"],
        env=os.environ | {"PADDLE_QUANT_DISABLE": "1", "PADDLE_QUANT_CACHE": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    outcomes = dict(json.loads(line[8:]) for line in result.stdout.splitlines() if line.startswith("OUTCOME"))
    refusals = 0
    for feature in FEATURES[1:]:  # the first adds a name, and so has none that could move
        for target in (target for patch in feature.patches for target in patch.targets):
            assert target in outcomes, result.stderr[-3000:]
            outcome = outcomes[target]
            assert sorted(outcome["lost"]) == sorted(with_dependents(feature)), target
            assert outcome["half patched"] == [], target
            assert None not in outcome["answers"], target
            refusals += sum("is unavailable, because" in answer for answer in outcome["answers"])
    assert refusals >= 40  # after some renames the host itself fails first


def test_doctor_lists_every_feature_and_none_is_lost(cli):
    listed = cli("doctor", "--json").json["patches"]
    assert {name: each["state"] for name, each in listed.items()} == {
        each.name: "active" if each.module else "on first use" for each in FEATURES
    }
