"""What setup.cfg cannot say: the native library and the start-up hook."""

import importlib.util
import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

HOOK = "paddle_quant_plugin.pth"
LIBRARY = "paddle_quant_plugin.kernels._library"

# By its path, since in an upgrade the start-up hook has already imported the old package.
spec = importlib.util.spec_from_file_location("kernel_build", "paddle_quant_plugin/kernels/build.py")
build = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(build)
COMPILER = build.choose_compiler()


class BuildWithHook(build_py):
    """Puts the .pth file at the wheel's top, so that it is installed and removed with the package."""

    def run(self) -> None:
        super().run()
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(top)
        self.copy_file(HOOK, os.path.join(top, HOOK))


class BuildKernels(build_ext):
    """The library links no Python, so it needs neither its headers nor its compiler. Without it, NumPy stands in."""

    def run(self) -> None:
        record = build.build(Path(self.get_ext_fullpath(LIBRARY)), COMPILER)
        for problem in filter(None, (record.failure, *record.left_out.values())):
            self.warn(problem)


setup(
    cmdclass={"build_py": BuildWithHook, "build_ext": BuildKernels},
    ext_modules=[Extension(LIBRARY, sources=[], py_limited_api=True)],
    setup_requires=[build.ZIG_REQUIREMENT] if COMPILER == build.ZIG else [],
)
