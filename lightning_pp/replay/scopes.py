"""The globals, class attributes and closures that the user's code refers to."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from typing import Any

from lightning_pp.utils.python_state import Fields, is_users_function, names_in
from lightning_pp.utils.source import is_users_file

CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial, weakref.ref)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class _Globals:
    def __init__(self, scope: dict[str, Any]) -> None:
        self.__dict__ = scope


class Scopes:
    """Finds them once for each class and each function's code. Their labels are the same on all ranks."""

    def __init__(self) -> None:
        self._found: dict[object, dict[str, Fields]] = {}
        self._globals: dict[int, _Globals] = {}

    def roots(self, modules: dict[Any, Any]) -> dict[Any, Any]:
        """The `modules`, and what the code of their classes refers to."""
        roots = dict(modules)
        for cls in dict.fromkeys(map(type, modules.values())):
            for label, fields in self._of_class(cls).items():
                roots[label] = Fields(fields.owner, sorted({*fields, *roots.get(label, ())}))
        return roots

    def _of_class(self, cls: type) -> dict[str, Fields]:
        if cls not in self._found:
            self._found[cls] = self._search(cls)
        return self._found[cls]

    def of_function(self, function: Any) -> dict[str, Any]:
        """What one of the `CALLABLES` leads to."""
        if not isinstance(function, types.FunctionType):
            return _bound_to(function)
        if (code := function.__code__) not in self._found:
            self._found[code] = self._search(function)
        if not is_users_function(function):
            return {**self._found[code]}
        cells = {name: Fields(cell, ["cell_contents"]) for name, cell in _cells(function)}
        defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
        return {**self._found[code], **cells, **defaults}

    def _search(self, root: Any) -> dict[str, Fields]:
        found: dict[str, tuple[Any, set[str]]] = {}
        queue, seen = [root], {id(root)}

        def follow(value: Any) -> None:
            if id(value) not in seen:
                seen.add(id(value))
                queue.append(value)

        def note(label: str, owner: Any, name: str) -> None:
            if isinstance(value := Fields(owner, [name])[name], _CODE):
                follow(value)
            else:
                found.setdefault(label, (owner, set()))[1].add(name)

        for code in queue:
            if isinstance(code, type):
                for base in code.__bases__:
                    follow(base)
                for name, member in vars(code).items() if _is_users(sys.modules.get(code.__module__)) else ():
                    if name != "__init__" and hasattr(type(member), "__get__"):
                        follow(getattr(member, "fget", getattr(member, "__func__", member)))
                    elif not name.startswith(("__", "_abc_")):
                        note(f"{code.__module__}.{code.__qualname__}", code, name)
            elif isinstance(code, types.FunctionType) and (inner := getattr(code, "__wrapped__", None)):
                follow(inner)
            if not is_users_function(code):
                continue
            scope = self._globals.setdefault(id(code.__globals__), _Globals(code.__globals__))
            for name in sorted(names_in(code.__code__)):
                if isinstance(value := code.__globals__.get(name), types.ModuleType) and _is_users(value):
                    other = self._globals.setdefault(id(vars(value)), _Globals(vars(value)))
                    for attribute in sorted(vars(value).keys() & set(code.__code__.co_names)):
                        note(value.__name__, other, attribute)
                elif name in code.__globals__ or name in names_in(code.__code__, "STORE_GLOBAL"):
                    note(str(code.__globals__.get("__name__")), scope, name)
            for name, cell in _cells(code) if code is not root else ():
                note(f"{code.__qualname__}.{name}", cell, "cell_contents")
        return {label: Fields(owner, sorted(names)) for label, (owner, names) in found.items()}


def is_ours(call: Any) -> bool:
    """Whether one of the `CALLABLES` is bound by this package, and so leads to nothing of the user's."""
    function = call.func if isinstance(call, functools.partial) else getattr(call, "__func__", None)
    return str(getattr(function, "__module__", "")).startswith("lightning_pp.")


def _bound_to(call: Any) -> dict[str, Any]:
    if isinstance(call, weakref.ref):
        return {"referent": weakref.ref.__call__(call)}
    if is_ours(call):
        return {}
    if isinstance(call, functools.partial):
        return {"func": call.func, "args": call.args, "keywords": call.keywords}
    return {"__self__": call.__self__, "__func__": getattr(call, "__func__", None)}


def _cells(function: Any) -> list[tuple[str, types.CellType]]:
    return list(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _is_users(module: object) -> bool:
    """A script that was typed in, as in a notebook, has no file."""
    fields = vars(module) if type(module) is types.ModuleType else {}
    return is_users_file(fields["__file__"]) if fields.get("__file__") else fields.get("__name__") == "__main__"
