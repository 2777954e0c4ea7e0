"""What release 2 stored still opens, and gives the same outputs."""

import numpy as np
import paddlex
import pytest
import release_1
import release_2
from test_released_results import assert_same_logits, assert_same_outputs, assert_same_page


@pytest.fixture(autouse=True)
def results(root):
    release_2.restore(root)


def test_rotated_layers_of_5_and_6_bits(cli):
    assert cli("inspect", "results/format-2", "--json").json["format_version"] == 2
    assert_same_logits("results/format-2")
    release_1.load("results/format-2").save_pretrained("saved")
    assert_same_logits("saved", stored_as="results/format-2")


def test_a_pipeline_in_w8a8():
    assert_same_page(paddlex.create_pipeline("results/pipeline/pipeline.yaml"), "results/pipeline.npz")


def test_a_document_model():
    assert_same_outputs(release_2.document_logits("results/document"), np.load("results/document.npz")["logits"])


def test_a_checkpoint_of_training_is_finished_once_its_options_are_given(cli, refused):
    assert "Give the scheme and the options" in refused("quantize", "results/checkpoint")
    cli("quantize", "results/checkpoint", "--scheme", "w4a16", "--group-size", 16, "--no-verify", "--work-dir", "out")
    assert_same_logits("out", stored_as="results/checkpoint")
