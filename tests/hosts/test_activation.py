import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import paddlenlp.transformers as zoo
import tiny

OFF = os.environ | {"PADDLE_QUANT_DISABLE": "1"}


def script(name, *arguments, **options):
    return subprocess.run(
        [os.path.join(os.path.dirname(sys.executable), name), *map(str, arguments)],
        capture_output=True,
        text=True,
        **options,
    )


def test_start_up_and_help_import_nothing_heavy():
    code = (
        "import sys; before = set(sys.modules); import paddle_quant_plugin.hosts.startup as s; s.on_start(); "
        "print(*sorted(set(sys.modules) - before))"
    )
    bare = subprocess.check_output(
        [sys.executable, "-S", "-c", f"import os; {code}"], cwd=tiny.FIXTURES.parents[1], text=True
    )
    assert bare.split() == ["paddle_quant_plugin", "paddle_quant_plugin.hosts", "paddle_quant_plugin.hosts.startup"]
    imports = script("paddle-quant", "quantize", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "--work-dir" in imports.stdout
    assert not {line.split()[-1] for line in imports.stderr.splitlines()} & {"numpy", "paddle", "scipy"}


def test_the_off_switch_and_activating_by_hand(llama):
    code = """
import sys, paddlenlp.transformers as zoo
print(hasattr(zoo.PretrainedModel.from_pretrained, "__wrapped__"))
import paddle_quant_plugin as pq
pq.activate(); pq.activate()
print(type(zoo.AutoModelForCausalLM.from_pretrained(sys.argv[1], quantize="w8").lm_head).__name__)
"""
    assert tiny.python(code, llama, env=OFF).stdout.split() == ["False", "QuantizedLinear"]


def test_a_float_model_loads_as_before(llama):
    model = zoo.AutoModelForCausalLM.from_pretrained(str(llama))
    assert model.training and "forward" not in vars(model.llama)
    np.testing.assert_array_equal(tiny.output(model), tiny.output(tiny.build("llama")))


def test_the_hosts_commands_remain():
    listed = script("paddlenlp", "--help").stdout
    assert all(name in listed for name in ("download", "search", "server", "install", "quantize", "quant "))


def test_an_unknown_host_still_imports(tmp_path):
    (tmp_path / "paddlenlp").mkdir()
    (tmp_path / "paddlenlp/__init__.py").write_text("__version__ = '9.0'")
    result = tiny.python("import paddlenlp; print(paddlenlp.__version__)", cwd=tmp_path)
    assert result.stdout.strip() == "9.0" and 'from_pretrained" is unavailable' in result.stderr


def test_doctor_names_a_broken_plugin_and_uses_a_working_one(tmp_path, llama):
    modules = {
        "good": """
            import paddle_quant_plugin as pq
            @pq.hookimpl
            def paddle_quant_schemes():
                return [pq.Scheme("w4g32", pq.WeightFormat(4, 32))]
            @pq.hookimpl
            def paddle_quant_commands():
                def hello():
                    print("hello")
                return [hello]
        """,
        "crashes": "raise RuntimeError('on import')",
        "misspelt": "import paddle_quant_plugin as pq\n@pq.hookimpl\ndef paddle_quant_shemes(): pass",
        "greedy": "from good import pq\n@pq.hookimpl\ndef paddle_quant_schemes(): return [pq.Scheme('w8a8', None)]",
        "confused": "import paddle_quant_plugin as pq\n@pq.hookimpl\ndef paddle_quant_algorithms(): return ['gptq2']",
    }
    for name, source in modules.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
    (tmp_path / "extras-1.dist-info").mkdir()
    (tmp_path / "extras-1.dist-info/METADATA").write_text("Name: extras\nVersion: 1\n")
    (tmp_path / "extras-1.dist-info/entry_points.txt").write_text(
        "[paddle_quant]\n" + "".join(f"{name} = {name}\n" for name in modules)
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    findings = json.loads(script("paddle-quant", "doctor", "--json", env=environment).stdout)
    assert sorted(problem.split("'")[1] for problem in findings["problems"]) == [
        "confused",
        "crashes",
        "greedy",
        "misspelt",
    ]
    assert findings["start-up hook"] == "active"
    assert script("paddle-quant", "hello", env=environment).stdout == "hello\n"
    result = script(
        "paddle-quant",
        "quantize",
        llama,
        "--scheme",
        "w4g32",
        "--no-verify",
        "--json",
        "--work-dir",
        tmp_path / "out",
        env=environment,
    )
    assert json.loads(result.stdout)["layers"]["int4, groups of 32"] == 14
