"""Runs paddle2onnx. It can abort, so this is a process of its own: converter PROGRAM PARAMETERS OUTPUT."""

import sys
from pathlib import Path

import paddle

from .conversion import UNKNOWN
from .pir import PirProgram

OPSET = 17
_STRUCTURAL = {"data", "feed", "fetch", "if", "while"}


def _translated(program: Path, parameters: Path, prefix: Path) -> tuple[Path, Path]:
    """paddle2onnx translates a legacy program too, but leaves no moment to mend the result."""
    from paddle2onnx.convert import load_parameter, save_program

    paddle.enable_static()
    with paddle.pir_utils.OldIrGuard():
        loaded = paddle.static.load_inference_model(str(program.with_suffix("")), paddle.static.Executor("cpu"))[0]
    translated = paddle.pir.translate_to_pir(loaded.desc)
    load_parameter(translated)
    save_program(translated, str(prefix))
    paddle.disable_static()
    return prefix.with_suffix(".json"), prefix.with_suffix(".pdiparams")


def _without_converter(program: PirProgram) -> list[str]:
    """paddle2onnx aborts on such an operator without naming it. It lists those that it has under their legacy names."""
    from paddle2onnx.paddle2onnx_cpp2py_export import get_all_supported_operators_pir

    known = {
        name
        for each in get_all_supported_operators_pir()
        for name in (each, paddle.base.core._get_phi_kernel_name(each))
    }
    return sorted({name.removesuffix("_") for name in program.operators()} - known - _STRUCTURAL)


def main(program: Path, parameters: Path, output: Path) -> None:
    import paddle2onnx

    if program.suffix != ".json":
        program, parameters = _translated(program, parameters, output.with_name("translated"))
    mended = PirProgram(program)
    mended.retag_interpolation()
    print(UNKNOWN, *_without_converter(mended), flush=True)
    mended.write(program := output.with_name("mended.json"))
    # Its default optimizer installs packages as it runs.
    paddle2onnx.export(str(program), str(parameters), str(output), opset_version=OPSET, optimize_tool="None")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
