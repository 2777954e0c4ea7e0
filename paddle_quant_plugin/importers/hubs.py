"""Downloads a model's files from a hub, through PaddleNLP's own clients and cache."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from paddlenlp.utils.download import bos_aistudio_hf_try_to_load_from_cache, resolve_file_path
from paddlenlp.utils.download.aistudio_hub_download import aistudio_hub_url, get_aistudio_file_metadata
from paddlenlp.utils.download.bos_download import REPO_TYPE, bos_url, get_bos_file_metadata

from ..errors import QuantizationError

HUBS = ("huggingface", "bos", "aistudio", "modelscope")  # "bos" is Baidu's storage, and PaddleNLP's default
MODELSCOPE_VARIABLE = "from_modelscope"

_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_HOW_TO_LOG_IN = {
    "huggingface": "accept its terms on its page, and log in with `hf auth login` or set HF_TOKEN",
    "aistudio": "set AISTUDIO_ACCESS_TOKEN",
    "modelscope": "log in with `modelscope login`",
}
_LONGEST_CAUSE = 300


class Unreachable(QuantizationError):
    """The hub gave no answer at all."""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _status_of(error: BaseException) -> int | None:
    """PaddleNLP turns each client's errors into an OSError, so the answer of the server lies further down."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", None) or getattr(cause, "status_code", None)
        if status:
            return status
    return None


def login_advice(hub: str) -> str:
    return f"If the model is gated or private, {_HOW_TO_LOG_IN.get(hub, 'ask its owner for access')}."


@dataclass
class Repository:
    """One model on one of the `HUBS`.

    Attributes:
        has_answered: The hub itself, and not only the cache, has answered a request.
        is_offline: It has not, and one request has failed to reach it.
    """

    name: str
    hub: str
    subfolder: str = ""
    cache_dir: str | None = None
    has_answered: bool = False
    is_offline: bool = False

    def download(self, file_names: list[str]) -> Path | None:
        """The first of these files that the cache has, or else the hub. None means that the hub says it has none."""
        cached = next(filter(None, map(self._cached, file_names)), None)
        return cached or next(filter(None, map(self._fetched, file_names)), None)

    def download_optional(self, file_name: str) -> Path | None:
        """Offline, what the cache has is taken for all that there is."""
        if self.is_offline:
            return self._cached(file_name)
        try:
            return self.download([file_name])
        except Unreachable:
            if self.has_answered:
                raise
            self.is_offline = True
            return None

    def _cached(self, file_name: str) -> Path | None:
        if self.hub == "modelscope":  # its client looks in its own cache
            return None
        path = bos_aistudio_hf_try_to_load_from_cache(
            self.name,
            file_name,
            self.cache_dir,
            self.subfolder,
            from_aistudio=self.hub == "aistudio",
            from_hf_hub=self.hub == "huggingface",
        )
        return Path(path) if isinstance(path, str) else None

    def _fetched(self, file_name: str) -> Path | None:
        try:
            path = self._from_modelscope(file_name) if self.hub == "modelscope" else self._from_host(file_name)
        except QuantizationError:
            raise
        except Exception as error:  # each hub's client has errors of its own
            if _status_of(error) != HTTPStatus.NOT_FOUND:
                raise self._failure(file_name, error) from None
            path = None
        self.has_answered = True
        return Path(path) if path else None

    def _from_host(self, file_name: str) -> str | None:
        path = resolve_file_path(
            self.name,
            file_name,
            self.subfolder or None,
            cache_dir=self.cache_dir,
            from_hf_hub=self.hub == "huggingface",
            from_aistudio=self.hub == "aistudio",
        )
        if path is None:
            self._ask_again(posixpath.join(self.subfolder, file_name))
        return path

    def _ask_again(self, file_name: str) -> None:
        """The host takes any error of Baidu's hubs, a 503 too, for an absent file. These calls raise it."""
        if self.hub == "bos":
            get_bos_file_metadata(bos_url(self.name, file_name, repo_type=REPO_TYPE))
        elif self.hub == "aistudio":
            get_aistudio_file_metadata(aistudio_hub_url(self.name, file_name))
        else:
            return
        raise ConnectionError("the hub failed, and then had the file")

    def _from_modelscope(self, file_name: str) -> str | None:
        """The host passes this function's options by position, which it no longer takes, and hides the error."""
        try:
            from modelscope.hub.errors import NotExistError
            from modelscope.hub.file_download import model_file_download
        except ImportError:
            raise QuantizationError("Downloads from ModelScope need its client: pip install modelscope.") from None
        try:
            return model_file_download(self.name, posixpath.join(self.subfolder, file_name), cache_dir=self.cache_dir)
        except NotExistError:
            return None

    def _failure(self, file_name: str, error: Exception) -> QuantizationError:
        failed = f"Cannot download {file_name} of {self.name} from {self.hub}"
        status = _status_of(error)
        if status in _DENIED:
            return QuantizationError(f"{failed}: access is denied (status {status}). {login_advice(self.hub)}")
        if status is not None and status >= HTTPStatus.BAD_REQUEST:
            return QuantizationError(f"{failed}: the hub answered with status {status}. Try again later.")
        *_, first_error = _causes(error)
        cause = " ".join(str(first_error).split())[:_LONGEST_CAUSE].rstrip(".")
        return Unreachable(f"{failed}: {cause}. Check the connection.")
