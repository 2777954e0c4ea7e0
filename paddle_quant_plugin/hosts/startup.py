"""Waits for a host's import, and patches it then.

The .pth file runs this in every Python process, so it imports only what the interpreter has loaded by then.
"""

import os
import sys

TYPE_CHECKING = False  # importing typing would cost more than all the rest
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType

NO_PADDLE = (
    'Paddle is not installed. Run: pip install ".[cpu]" in the paddle-quant-plugin folder, or pip install paddlepaddle'
)
_BAD_INPUT_STATUS = 2

_AISTUDIO_HUB = "aistudio_sdk.hub"
# For a module of a host, the module beside this one whose `patch` is given it.
_PATCHES = {
    "paddlenlp": "paddlenlp.from_pretrained",
    "paddlenlp.cli.main": "paddlenlp.cli",
    "paddlex": "paddlex.create",
    "paddlex.paddlex_cli": "paddlex.cli",
    "paddlex.inference.models.common.transformers.transformers.model_utils": "paddlex.from_pretrained",
    "paddleocr": "paddleocr.arguments",
}


def require_paddle() -> None:
    """Raises ModuleNotFoundError, with the remedy, unless Paddle is installed. It does not import Paddle."""
    from importlib.util import find_spec

    if "paddle" not in sys.modules and find_spec("paddle") is None:
        raise ModuleNotFoundError(NO_PADDLE, name="paddle")


def _supply_download(module: "ModuleType") -> None:
    """PaddleNLP imports a function that aistudio-sdk dropped in 0.3, the oldest version that PaddleX takes."""

    def download(*args: object, **kwargs: object) -> None:
        raise RuntimeError("This PaddleNLP function needs aistudio-sdk below 0.3.")

    vars(module).setdefault("download", download)


def _patch(name: str, module: "ModuleType") -> None:
    if name == _AISTUDIO_HUB:
        _supply_download(module)
        return
    from importlib import import_module

    try:
        patcher = import_module(f"{__package__}.{_PATCHES[name]}")
        patcher.patch(module)
    except Exception as error:  # whatever an unknown version has changed, the host must still import
        print(f"paddle-quant-plugin is inactive in {name}: {error!r}. Run `paddle-quant doctor`.", file=sys.stderr)


def _is_paddlenlp_script() -> bool:
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    return program.removesuffix(".exe") == "paddlenlp"


def _prepare_for_paddlenlp() -> None:
    """PaddleNLP needs Paddle without requiring it, and its script imports it before any command of ours can speak."""
    if not _is_paddlenlp_script():
        require_paddle()
        return
    try:
        require_paddle()
    except ModuleNotFoundError:
        print(NO_PADDLE, file=sys.stderr)
        raise SystemExit(_BAD_INPUT_STATUS) from None

    verb = sys.argv[1] if len(sys.argv) > 1 else None
    if verb in ("quantize", "quant"):
        import warnings

        warnings.simplefilter("ignore")  # the hosts warn as they import, before our log is open


class _PatchingLoader:
    """Stands in for the loader of a module's `spec` until the module runs, and then patches that."""

    def __init__(self, spec: "ModuleSpec", loader: "Loader") -> None:
        self._spec = spec
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        # The module gets its true loader back, since libraries find a package's data by the class of that.
        self._spec.loader = self._loader
        module.__loader__ = self._loader
        if self._spec.name == "paddlenlp":
            _prepare_for_paddlenlp()
        self._loader.exec_module(module)
        _patch(self._spec.name, module)


class _WatchingFinder:
    """Lets the finders after it find a `watched` module, and gives that a `_PatchingLoader`."""

    def __init__(self) -> None:
        self.watched: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in self.watched:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in later_finders:
            if not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec is None:
                continue
            if spec.loader is not None and hasattr(spec.loader, "exec_module"):
                spec.loader = _PatchingLoader(spec, spec.loader)  # type: ignore[assignment]
            return spec
        return None


_finder = _WatchingFinder()


def _watch(name: str) -> None:
    """Patches the module once: now if it is imported already, or else on its import."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if name in _finder.watched:
        return
    _finder.watched.add(name)
    if name in sys.modules:
        _patch(name, sys.modules[name])


def activate() -> None:
    """Hooks into PaddleNLP, PaddleX and paddleocr, now or on their import. An installed package does so itself."""
    _watch(_AISTUDIO_HUB)
    for name in _PATCHES:
        _watch(name)


def is_disabled() -> bool:
    return os.environ.get("PADDLE_QUANT_DISABLE", "").lower() not in ("", "0", "false")


def on_start() -> None:
    if is_disabled():
        _watch(_AISTUDIO_HUB)  # this repair stays, because PaddleNLP does not import without it
    else:
        activate()
