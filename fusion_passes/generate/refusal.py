"""Why a call is left to transformers' own loop."""


class Declined(Exception):
    """Its message is the reason that the report gives."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def first_line(error: BaseException) -> str:
    """`error` as the report quotes it."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
