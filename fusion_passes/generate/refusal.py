"""Why a call is left to transformers' own loop."""


class Declined(Exception):
    """Its message is the reason that the report gives."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)
