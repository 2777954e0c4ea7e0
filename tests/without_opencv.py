"""PaddleX's OpenCV needs the system's libGL. Where that is missing, whatever imports PaddleX is skipped."""

import os
import sys

import pytest


class SkipsPaddleX:
    def __init__(self, reason):
        self.reason = reason

    def find_spec(self, name, path=None, target=None):
        if name == "paddlex":
            pytest.skip(self.reason, allow_module_level=True)


try:
    import cv2  # noqa: F401
except ImportError as error:
    if os.environ.get("CI"):
        raise
    sys.meta_path.insert(0, SkipsPaddleX(f"OpenCV does not load: {error}"))
