"""What setup.cfg cannot say: the native library and the start-up hook."""

import os
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

HOOK = "paddle_quant_plugin.pth"
SOURCES = "paddle_quant_plugin/kernels/csrc"


class BuildWithHook(build_py):
    """Puts the .pth file at the wheel's top, so that it is installed and removed with the package."""

    def run(self) -> None:
        super().run()
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(top)
        self.copy_file(HOOK, os.path.join(top, HOOK))


setup(
    cmdclass={"build_py": BuildWithHook},
    ext_modules=[
        Extension(
            "paddle_quant_plugin.kernels._library",
            sorted(glob(f"{SOURCES}/*.cpp")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            language="c++",
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-Wno-psabi"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,  # without a compiler, NumPy stands in
        )
    ],
)
