"""The releases of vLLM that the adapter is tested with."""

from importlib.metadata import PackageNotFoundError, version

SUPPORTED = ("0.26", "0.35", "0.36")
IN_WORDS = f"{', '.join(SUPPORTED[:-1])} and {SUPPORTED[-1]}"


def installed() -> str:
    try:
        return version("vllm")
    except PackageNotFoundError:
        return "of unknown version"


def is_supported() -> bool:
    return ".".join(installed().split(".")[:2]) in SUPPORTED


def cannot_hook(cause: str) -> RuntimeError:
    return RuntimeError(
        f"fusion-passes cannot hook custom_passes into vLLM {installed()}: {cause}. "
        f"The supported releases are {IN_WORDS}."
    )
