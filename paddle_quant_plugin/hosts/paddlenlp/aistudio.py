"""Lets PaddleNLP import beside a version of aistudio-sdk that lacks a function which it imports."""


def add_download(namespace: dict[str, object]) -> dict[str, object]:
    """Adds a stub `download`, which only raises, to the namespace of `aistudio_sdk.hub` if the real one is absent."""

    def download(*args: object, **kwargs: object) -> None:
        raise RuntimeError("This PaddleNLP function needs aistudio-sdk below 0.3.")

    namespace.setdefault("download", download)
    return namespace
