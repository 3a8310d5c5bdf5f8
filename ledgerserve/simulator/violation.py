"""What the simulator raises. It does not use `assert`, so that its checks hold under `python -O` too."""


class Violation(AssertionError):
    """The scheduler or the cache broke a rule."""


def require(holds: object, rule: str) -> None:
    if not holds:
        raise Violation(rule)
