"""Stands in for the function of aistudio-sdk that PaddleNLP imports."""


def supply_download(namespace: dict[str, object]) -> dict[str, object]:
    def download(*args: object, **kwargs: object) -> None:
        raise RuntimeError("This PaddleNLP function needs aistudio-sdk below 0.3.")

    namespace.setdefault("download", download)
    return namespace
