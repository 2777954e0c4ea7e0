"""Lets PaddleNLP import beside a version of aistudio-sdk that lacks a function which it imports."""


def add_download(namespace: dict[str, object]) -> dict[str, object]:
    """Adds a `download` that only raises to the namespace of `aistudio_sdk.hub`, unless it has the real one."""

    def download(*args: object, **kwargs: object) -> None:
        raise RuntimeError("This PaddleNLP function needs aistudio-sdk below 0.3.")

    namespace.setdefault("download", download)
    return namespace
