"""Installs an import hook that patches each host (PaddleNLP, PaddleX or paddleocr) when it is imported.

Our .pth file runs this module in every Python process, so it imports only what the interpreter has loaded by then.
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

_AISTUDIO = "aistudio_sdk"
_HOSTS = ("paddlenlp", "paddlex", "paddleocr")
_watched_packages: set[str] = set()


def require_paddle() -> None:
    """Raises ModuleNotFoundError, with the remedy, unless Paddle is installed. It does not import Paddle."""
    from importlib.util import find_spec

    if "paddle" not in sys.modules and find_spec("paddle") is None:
        raise ModuleNotFoundError(NO_PADDLE, name="paddle")


def _patch(module_name: str) -> None:
    from . import patching

    for feature in patching.find_features(module_name):
        patching.apply_patches(feature)


def _prepare_for_paddlenlp() -> None:
    """Explains a missing Paddle, and silences the import's warnings if PaddleNLP's script is to run our command.

    PaddleNLP needs Paddle without declaring it, and its script imports Paddle before any command of ours runs.
    """
    is_script = bool(sys.argv) and os.path.basename(sys.argv[0]).removesuffix(".exe") == "paddlenlp"
    try:
        require_paddle()
    except ModuleNotFoundError:
        if not is_script:
            raise
        print(NO_PADDLE, file=sys.stderr)
        raise SystemExit(_BAD_INPUT_STATUS) from None

    if is_script and len(sys.argv) > 1 and sys.argv[1] in ("quantize", "quant"):
        import warnings

        warnings.simplefilter("ignore")  # the hosts warn as they import, before our log is open


class _PatchingLoader:
    """A stand-in for a module's loader, which patches the module once it has run."""

    def __init__(self, spec: "ModuleSpec", loader: "Loader") -> None:
        self._spec = spec
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        # The module gets its true loader back, since libraries find a package's data by the loader's class.
        self._spec.loader = self._loader
        module.__loader__ = self._loader
        if self._spec.name == "paddlenlp":
            _prepare_for_paddlenlp()
        self._loader.exec_module(module)
        _patch(self._spec.name)


class _PatchingFinder:
    """An import hook that gives each module with patches a `_PatchingLoader`. The finders after it do the search."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name.partition(".")[0] not in _watched_packages:
            return None
        from .patching import find_features

        if not find_features(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is None:
                continue
            if spec.loader is not None and hasattr(spec.loader, "exec_module"):
                spec.loader = _PatchingLoader(spec, spec.loader)  # type: ignore[assignment]
            return spec
        return None


_finder = _PatchingFinder()


def _watch(package: str) -> None:
    """Patches the package's modules: now if they are imported already, or else on their import."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if package in _watched_packages:
        return
    _watched_packages.add(package)
    for name in sorted(name for name in list(sys.modules) if name.partition(".")[0] == package):
        _patch(name)


def activate() -> None:
    """Hooks into PaddleNLP, PaddleX and paddleocr, now or on their import.

    If this package is installed, that happens without this call.
    """
    for package in (_AISTUDIO, *_HOSTS):
        _watch(package)


def is_watching() -> bool:
    """Returns whether `activate` has run in this process."""
    return _watched_packages.issuperset(_HOSTS)


def is_disabled() -> bool:
    return os.environ.get("PADDLE_QUANT_DISABLE", "").lower() not in ("", "0", "false")


def on_start() -> None:
    """Activates the patches unless the user has disabled them. The .pth file calls this."""
    if is_disabled():
        _watch(_AISTUDIO)  # this repair stays, because PaddleNLP does not import without it
    else:
        activate()
