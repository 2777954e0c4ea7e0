import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import tiny

OPTIONS = ["--scheme", "w4a16+kvint8", "--static-kv", "--calib-samples", "7", "--no-verify"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo", "PADDLE_QUANT_THREADS": "1"}
LEAVE = """
from paddle_quant_plugin.hosts.paddle_teardown import skipping_teardown
with skipping_teardown():
    raise SystemExit(0)
"""
SECOND_RANK_DIES = """
import os, signal, paddlenlp
from paddle_quant_plugin.cli.app import script
from paddle_quant_plugin.calibration.block_solver import BlockSolver
if os.environ["PADDLE_TRAINER_ID"] == "1":
    BlockSolver.advance = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
script()
"""
CALLER_GOES_ON = """
from paddle_quant_plugin.cli.app import main
try:
    main()
except SystemExit as ended:
    print("went on after", ended.code, flush=True)
"""
SECOND_RANK_IS_SLOW = """
import time
from paddle_quant_plugin.runtime.ranks import Ranks, Work
print(Ranks.join().share([Work(2, lambda: "quick"), Work(1, lambda: time.sleep(33) or "slow")]), flush=True)
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def test_two_ranks_under_the_launcher_match_one_process(cli, llama, tmp_path):
    launch = [
        sys.executable,
        "-m",
        "paddle.distributed.launch",
        "--host",
        "127.0.0.1",
        "--nproc_per_node",
        "2",
        "--log_dir",
        tmp_path / "logs",
    ]
    script = os.path.join(os.path.dirname(sys.executable), "paddle-quant")
    result = subprocess.run(
        [*launch, script, "quantize", llama, *OPTIONS, "--work-dir", tmp_path / "two"],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Quantizing blocks" in (tmp_path / "logs/workerlog.1").read_text()
    cli("quantize", llama, *OPTIONS, "--work-dir", tmp_path / "one")
    one, two = tiny.tensors(tmp_path / "one"), tiny.tensors(tmp_path / "two")
    assert one.keys() == two.keys()
    # Sums in another order flip a few roundings, and GPTQ passes each flip on.
    for name in (name for name in one if "layers.0" in name):
        assert np.isclose(one[name], two[name], rtol=2e-3).mean() > 0.97, name
    errors = [tiny.manifest(tmp_path / each)["errors"] for each in ("one", "two")]
    np.testing.assert_allclose(list(errors[0].values()), list(errors[1].values()), rtol=0.05)


def two_ranks(code, *arguments):
    """Rank 0's exit status and output, with no launcher to clean up after a failure."""
    addresses = [free_address(), free_address()]
    shared = os.environ | LOOPBACK | {"PADDLE_TRAINERS_NUM": "2", "PADDLE_TRAINER_ENDPOINTS": ",".join(addresses)}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code + LEAVE, *arguments],
            env=shared | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": address},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank, address in enumerate(addresses)
    ]
    try:
        output = ranks[0].communicate(timeout=240)[0]
    finally:
        for process in ranks:
            process.kill()
    return ranks[0].returncode, output


def test_two_ranks_calibrate_through_the_hosts_layers_as_one_process_does(cli, tmp_path):
    source = tiny.save(tiny.build("nezha"), tmp_path / "source")
    command = "quantize", source, "--static-activations", "--calib-samples", "9", "--no-verify", "--work-dir"
    status, output = two_ranks("from paddle_quant_plugin.cli.app import script; script()", *command, tmp_path / "two")
    assert status == 0, output
    cli(*command, tmp_path / "one")
    one, two = (tiny.tensors(tmp_path / each) for each in ("one", "two"))
    assert one.keys() == two.keys()
    for name in (name for name in one if "layers.0" in name):
        assert np.isclose(one[name], two[name], rtol=2e-3).mean() > 0.97, name


def test_two_ranks_solve_again_what_the_first_has_chosen_for_a_budget(cli, llama, tmp_path):
    command = "quantize", llama, *OPTIONS, "--max-size", "80kB", "--work-dir"
    status, output = two_ranks("from paddle_quant_plugin.cli.app import script; script()", *command, tmp_path / "two")
    assert status == 0, output
    cli(*command, tmp_path / "one")
    one, two = (tiny.manifest(tmp_path / each) for each in ("one", "two"))
    assert (tmp_path / "two/model.safetensors").stat().st_size <= 80_000
    # Sums in another order can tip a near tie for the budget's last bytes, which moves one group of layers for another.
    alike = [name for name in one["errors"] if one["layers"][name] == two["layers"][name]]
    assert len(one["errors"]) - len(alike) <= 5
    np.testing.assert_allclose([one["errors"][n] for n in alike], [two["errors"][n] for n in alike], rtol=0.1)


def test_a_dead_rank_ends_the_job(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_PG_TIMEOUT", "15000")  # the launcher would end the others at once
    status, output = two_ranks(SECOND_RANK_DIES, "quantize", llama, *OPTIONS, "--work-dir", tmp_path / "out")
    assert status == 2 and "lost another rank" in output
    assert not (tmp_path / "out").exists() and list(tmp_path.glob(".out*/resume/block-0.safetensors"))


def test_a_program_goes_on_after_a_distributed_command(llama, tmp_path):
    command = "quantize", llama, "--algorithm", "rtn", "--no-verify", "--work-dir", tmp_path / "out"
    status, output = two_ranks(CALLER_GOES_ON, *command)
    assert status == 0 and "went on after 0" in output, output


def test_a_slow_rank_outlasts_the_timeout_of_gloo():
    status, output = two_ranks(SECOND_RANK_IS_SLOW)
    assert status == 0 and "['quick', 'slow']" in output


def test_two_ranks_train_as_one_process_does(cli, tmp_path):
    source = tiny.save(tiny.build("ernie"), tmp_path / "source")
    command = (
        "qat",
        source,
        "--algorithm",
        "rtn",
        "--scheme",
        "w4a16",
        "--steps",
        "4",
        "--lr",
        "1e-3",
        "--batch-size",
        "5",
    )
    status, output = two_ranks(
        "from paddle_quant_plugin.cli.app import script; script()",
        *command,
        "--no-verify",
        "--work-dir",
        tmp_path / "two",
    )
    assert status == 0, output
    cli(*command, "--no-verify", "--work-dir", tmp_path / "one")
    one, two = (json.loads((tmp_path / each / "report.json").read_text())["training"] for each in ("one", "two"))
    assert len(set(one["held_out_losses"].values())) == 5  # every step has changed the model
    assert two["held_out_losses"] == pytest.approx(one["held_out_losses"], rel=0.02)


DATA_PARALLEL = """
import paddle, paddle.distributed as dist, paddle_quant_plugin as pq
from paddle import nn
dist.init_parallel_env()
paddle.seed(dist.get_rank())
layers = nn.Conv2D(3, 8, 3), nn.BatchNorm2D(8), nn.ReLU(), nn.Conv2D(8, 4, 3), nn.Flatten(), nn.Linear(16, 2)
model = paddle.DataParallel(pq.prepare_qat(nn.Sequential(*layers)))
optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
for _ in range(3):
    model(paddle.randn([4, 3, 6, 6])).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
own = pq.convert(model)(paddle.linspace(-2, 2, 108).reshape([1, 3, 6, 6]))
first, total = own.clone(), own.clone()
dist.all_reduce(total)
print("same" if bool((total == 2 * first).all() and first.abs().sum() > 0) else "different")
"""


def test_data_parallel_ranks_end_with_the_same_model():
    status, output = two_ranks(DATA_PARALLEL)
    assert status == 0 and "same" in output.split(), output
