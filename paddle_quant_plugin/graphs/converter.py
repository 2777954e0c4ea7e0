"""Runs paddle2onnx. It can abort, so this is a process of its own: converter PROGRAM PARAMETERS OUTPUT."""

import sys
from pathlib import Path

import onnx
import paddle

from .batched_nms import batch_nms
from .conversion import UNSUPPORTED_HEADING
from .files import PARAMETERS_SUFFIX, PIR_SUFFIX, GraphFiles
from .pir import PirProgram

OPSET = 17
_NEED_NO_CONVERTER = {"data", "feed", "fetch", "if", "while"}


def _translated_to_pir(legacy: GraphFiles, prefix: Path) -> GraphFiles:
    """paddle2onnx translates a legacy program too, but leaves no moment to mend the result."""
    from paddle2onnx.convert import load_parameter, save_program

    paddle.enable_static()
    with paddle.pir_utils.OldIrGuard():
        legacy_prefix = str(legacy.program.with_suffix(""))
        program, _, _ = paddle.static.load_inference_model(legacy_prefix, paddle.static.Executor("cpu"))
    translated = paddle.pir.translate_to_pir(program.desc)
    load_parameter(translated)
    save_program(translated, str(prefix))
    paddle.disable_static()
    return GraphFiles(prefix.with_suffix(PIR_SUFFIX), prefix.with_suffix(PARAMETERS_SUFFIX))


def _unsupported_operators(program: PirProgram) -> list[str]:
    """paddle2onnx aborts on such an operator without naming it."""
    from paddle2onnx.paddle2onnx_cpp2py_export import get_all_supported_operators_pir

    supported = set(_NEED_NO_CONVERTER)
    for legacy_name in get_all_supported_operators_pir():
        supported.add(legacy_name)
        supported.add(paddle.base.core._get_phi_kernel_name(legacy_name))
    used = {name.removesuffix("_") for name in program.operators()}  # the suffix marks the in-place form
    return sorted(used - supported)


def main(program: Path, parameters: Path, output: Path) -> None:
    import paddle2onnx

    files = GraphFiles(program, parameters)
    if files.format != "pir":
        files = _translated_to_pir(files, output.with_name("translated"))
    mended = PirProgram(files.program)
    mended.retag_doubles()
    print(UNSUPPORTED_HEADING, *_unsupported_operators(mended), flush=True)
    mended_path = output.with_name("mended.json")
    mended.write(mended_path)
    # Its default optimizer installs packages as it runs.
    paddle2onnx.export(str(mended_path), str(files.parameters), str(output), opset_version=OPSET, optimize_tool="None")
    if any(name.startswith("multiclass_nms") for name in mended.operators()):
        model = onnx.load(output)
        batch_nms(model)
        onnx.save(model, output)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
