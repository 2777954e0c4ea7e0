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

_AUTO_HUBS = ("huggingface", "bos")
_HOW_TO_LOG_IN = {
    "huggingface": "accept its terms on its page, and log in with `hf auth login` or set HF_TOKEN",
    "aistudio": "set AISTUDIO_ACCESS_TOKEN",
    "modelscope": "log in with `modelscope login`",
}
_MAX_CAUSE_LENGTH = 300


class Unreachable(QuantizationError):
    """The hub gave no answer at all."""


@dataclass
class Repository:
    """One model on one of the `HUBS`.

    Attributes:
        has_answered: Whether the hub itself, and not only the cache, has answered a request.
        is_offline: Whether the hub has never answered, and one request has failed to reach it.
    """

    name: str
    hub: str
    subfolder: str = ""
    cache_dir: str | None = None
    has_answered: bool = False
    is_offline: bool = False

    def download(self, file_names: list[str]) -> Path | None:
        """Returns the first of these files that is cached, or else downloads the first that the hub has, if any."""
        cached = next(filter(None, map(self._find_cached, file_names)), None)
        return cached or next(filter(None, map(self._fetch, file_names)), None)

    def download_optional(self, file_name: str) -> Path | None:
        """Returns a file that the model may lack. Offline, a file that is not in the cache counts as lacking."""
        if self.is_offline:
            return self._find_cached(file_name)
        try:
            return self.download([file_name])
        except Unreachable:
            if self.has_answered:
                raise
            self.is_offline = True
            return None

    @property
    def _hub_flags(self) -> dict[str, bool]:
        return {"from_hf_hub": self.hub == "huggingface", "from_aistudio": self.hub == "aistudio"}

    def _find_cached(self, file_name: str) -> Path | None:
        if self.hub == "modelscope":  # its client looks in its own cache
            return None
        path = bos_aistudio_hf_try_to_load_from_cache(
            self.name, file_name, self.cache_dir, self.subfolder, **self._hub_flags
        )
        return Path(path) if isinstance(path, str) else None

    def _fetch(self, file_name: str) -> Path | None:
        """Downloads one file. Returns None if the hub lacks it, and raises on any other failure."""
        fetch = self._fetch_from_modelscope if self.hub == "modelscope" else self._fetch_through_paddlenlp
        try:
            path = fetch(file_name)
        except QuantizationError:
            raise
        except Exception as error:  # each hub's client has errors of its own
            if _find_status(error) != HTTPStatus.NOT_FOUND:
                raise self._explain_failure(file_name, error) from None
            path = None
        self.has_answered = True
        return Path(path) if path else None

    def _fetch_through_paddlenlp(self, file_name: str) -> str | None:
        path = resolve_file_path(
            self.name, file_name, self.subfolder or None, cache_dir=self.cache_dir, **self._hub_flags
        )
        if path is not None or self.hub == "huggingface":
            return path
        # PaddleNLP treats any error of Baidu's hubs, even a 503, as a missing file. Asking again raises the error.
        full_name = posixpath.join(self.subfolder, file_name)
        if self.hub == "bos":
            get_bos_file_metadata(bos_url(self.name, full_name, repo_type=REPO_TYPE))
        else:
            get_aistudio_file_metadata(aistudio_hub_url(self.name, full_name))
        raise ConnectionError("the hub failed, and then had the file")

    def _fetch_from_modelscope(self, file_name: str) -> str | None:
        """Calls ModelScope's client directly. PaddleNLP passes it options by position, and hides the error."""
        try:
            from modelscope.hub.errors import NotExistError
            from modelscope.hub.file_download import model_file_download
        except ImportError:
            raise QuantizationError("Downloads from ModelScope need its client: pip install modelscope.") from None
        try:
            return model_file_download(self.name, posixpath.join(self.subfolder, file_name), cache_dir=self.cache_dir)
        except NotExistError:
            return None

    def _explain_failure(self, file_name: str, error: Exception) -> QuantizationError:
        failed = f"Cannot download {file_name} of {self.name} from {self.hub}"
        status = _find_status(error)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return QuantizationError(f"{failed}: access is denied (status {status}). {_advise_login(self.hub)}")
        if status is not None and status >= HTTPStatus.BAD_REQUEST:
            return QuantizationError(f"{failed}: the hub answered with status {status}. Try again later.")
        *_, first_error = _walk_causes(error)
        cause = " ".join(str(first_error).split())[:_MAX_CAUSE_LENGTH].rstrip(".")
        return Unreachable(f"{failed}: {cause}. Check the connection.")


def find_repository(name: str, hub: str, subfolder: str, cache_dir: str | None, configs: list[str]) -> Repository:
    """Returns the model on `hub`, which must have one of the files in `configs`.

    "auto" tries Hugging Face, and then Baidu.
    """
    hubs = _AUTO_HUBS if hub == "auto" else (hub,)
    failures = []
    for candidate in hubs:
        repository = Repository(name, candidate, subfolder, cache_dir)
        try:
            if repository.download(configs):
                return repository
        except QuantizationError as failure:  # the next hub may have it
            failures.append(failure)

    refusals = [failure for failure in failures if not isinstance(failure, Unreachable)]
    if refusals:
        raise QuantizationError(f"{name} is no local path, so it was taken for a hub id. {refusals[0]}")
    served = "the hubs serve" if hub == "auto" else f"{hub} serves"
    # To a user without access, a private model looks like one that does not exist.
    details = failures[0] if len(failures) == len(hubs) else _advise_login(hubs[0])
    raise QuantizationError(
        f"{name} is no local path, no PaddleNLP name, and no model that {served} to this machine. "
        f"Check the name, or choose a hub with --source. {details}"
    )


def _walk_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _find_status(error: BaseException) -> int | None:
    """Returns the HTTP status behind an error. PaddleNLP wraps each client's errors in an OSError."""
    for cause in _walk_causes(error):
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", None) or getattr(cause, "status_code", None)
        if status:
            return status
    return None


def _advise_login(hub: str) -> str:
    return f"If the model is gated or private, {_HOW_TO_LOG_IN.get(hub, 'ask its owner for access')}."
