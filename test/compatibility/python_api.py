"""`ledgerserve.__all__`, and the ways in which each name may be called."""

import inspect

_PROTOCOLS = {"__init__", "__call__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__aiter__"}


def exports(package):
    for name in package.__all__:
        yield from described(f"python {name}", getattr(package, name))


def described(path, thing):
    yield path
    if inspect.isclass(thing):
        yield from (f"{path} extends {base.__name__}" for base in thing.__mro__[1:-1] if base.__module__ == "builtins")
        for name, member in inspect.getmembers(thing):
            ours = inspect.isfunction(member) or inspect.ismethod(member) or isinstance(member, property)
            if ours and (name in _PROTOCOLS or not name.startswith("_")):
                yield from described(f"{path}.{name}", member)
    elif callable(thing):
        yield f"{path} {'awaited' if inspect.iscoroutinefunction(thing) else 'called'}"
        parameters = [one for one in inspect.signature(thing).parameters.values() if one.name != "self"]
        for place, parameter in enumerate(parameters, 1):
            yield from _parameter(path, place, parameter)


def _parameter(path, place, parameter):
    name, kind = parameter.name, parameter.kind
    if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        yield f"{path} takes {'*args' if kind is parameter.VAR_POSITIONAL else '**keywords'}"
        return
    if kind is not parameter.KEYWORD_ONLY:
        yield f"{path}({name}) at position {place}"
    if kind is not parameter.POSITIONAL_ONLY:
        yield f"{path}({name}) by keyword"
    if parameter.default is parameter.empty:
        yield f"{path} requires {name}"
    else:
        yield f"{path}({name}) default {parameter.default!r}"
