"""Notes where each of a loader's calls put its result, so that one call can be made again with other tensors."""

from collections.abc import Callable
from operator import methodcaller
from typing import Any, NamedTuple, TypeVar, cast

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.weights.loader import Loader
from ledgerserve.model_executor.weights.weight import Encoding

L = TypeVar("L", bound=Loader[Any])
Call = Callable[[Loader[Any]], object]


class LoadRecord(NamedTuple):
    spec: ModelSpec  # As the checkpoint settled it.
    names: frozenset[str]  # Of the whole model's tensors.
    encodings: dict[str, Encoding]
    blocks: list[range]  # For each call, which of `Backend.weight_blocks` it filled.


class _Observed:
    def __init__(self, loader: Loader[Any], after: Callable[[Call], None]) -> None:
        self._loader, self._after = loader, after

    def __getattr__(self, name: str) -> Any:
        if name not in Loader.__abstractmethods__:
            return getattr(self._loader, name)

        def method(*args: Any, **options: Any) -> Any:
            call = methodcaller(name, *args, **options)
            result = call(self._loader)
            self._after(call)
            return result

        return method


def observed(loader: L, after: Callable[[Call], None]) -> L:
    """`after` hears of each call that loads something."""
    return cast(L, _Observed(loader, after))
