"""Reading options as people write them, in Python or in yaml.

A parser takes the key and the value, and gives the value's one spelling. Every error names the key, the bad value and
the remedy: TypeError for the wrong kind of thing, else ValueError.
"""

import contextlib
import dataclasses
import difflib
import math
import numbers
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch

Auto = Literal["auto"]
_T = TypeVar("_T")

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float64", "fp64", "double"), torch.float64),
}


def option(default: Any, parser: Callable[[str, object], object]) -> Any:
    """A dataclass's field, with its parser."""
    return dataclasses.field(default=default, metadata={"parser": parser})


def invalid(key: str, value: object, expected: str, hint: str = "") -> str:
    return f"{key}={value!r} is not valid.{hint} Use {expected}."


def nearest(word: str, names: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, list(names), n=2)
    return f" Did you mean {either(map(repr, matches))}?" if matches else ""


def either(choices: Iterable[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


def spelling(value: object) -> str | None:
    """A string in its one spelling, or None for anything else."""
    return re.sub(r"[\s-]+", "_", value.strip().lower()) if isinstance(value, str) else None


def _is_none(value: object) -> bool:
    return value is None or spelling(value) in ("none", "null")


def _look_up(key: str, value: object, table: Mapping[str, _T], expected: str) -> _T:
    word = spelling(value)
    if word is None:
        raise TypeError(invalid(key, value, expected))
    if word not in table:
        raise ValueError(invalid(key, value, expected, nearest(word, table)))
    return table[word]


def finite_number(key: str, value: object, expected: str, words: Sequence[str] = ()) -> float:
    """A finite number, perhaps quoted. `words` are what a string that is no number may have been meant as."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(invalid(key, value, expected))
    with contextlib.suppress(ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    raise ValueError(invalid(key, value, expected, nearest(spelling(value) or "", words)))


def count(key: str, value: object, expected: str = "a whole number from 1 up", words: Sequence[str] = ()) -> int:
    number = finite_number(key, value, expected, words)
    if number < 1 or not number.is_integer():
        raise ValueError(invalid(key, value, expected))
    return int(number)


def count_or_auto(key: str, value: object) -> int | Auto:
    return "auto" if spelling(value) == "auto" else count(key, value, "a whole number from 1 up, or 'auto'", ["auto"])


def group_size(key: str, value: object) -> int | None:
    return None if _is_none(value) else count(key, value, "a whole number from 1 up, or None for all replicas")


def megabytes(key: str, value: object) -> float | None:
    if _is_none(value):
        return None
    expected = "a positive number of megabytes, or None for the default"
    number = finite_number(key, value, expected)
    if number <= 0:
        raise ValueError(invalid(key, value, expected))
    return number


def flag(key: str, value: object) -> bool:
    return value if isinstance(value, bool) else _look_up(key, value, _BOOLEANS, "True or False")


def flag_or_auto(key: str, value: object) -> object:
    if isinstance(value, bool):
        return value
    return _look_up(key, value, {**_BOOLEANS, "auto": "auto"}, "True, False or 'auto'")


def choice(*names: str) -> Callable[[str, object], str]:
    return lambda key, value: _look_up(key, value, {name: name for name in names}, either(map(repr, names)))


def dtype(key: str, value: object) -> torch.dtype | None:
    if _is_none(value):
        return None
    expected = "a floating dtype or its name (float32, bfloat16, float16, float64), or None"
    word = spelling(str(value) if isinstance(value, torch.dtype) else value)
    if word is None:
        raise TypeError(invalid(key, value, expected))
    name = word.removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError(invalid(key, value, expected, nearest(name, _DTYPES)))
    return _DTYPES[name]


def function(key: str, value: object) -> object:
    if _is_none(value):
        return None
    if not callable(value):
        raise TypeError(invalid(key, value, "a function from a micro-batch to its weight, or None for its rows"))
    return value


def module_names(key: str, value: object) -> tuple[str, ...] | None:
    if _is_none(value):
        return None
    expected = "a list of submodule names such as ['model.layers.8'], or None to balance automatically"
    items = value.split(",") if isinstance(value, str) else value
    # yaml reads the names of a Sequential's children as numbers.
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) or type(item) is int for item in items):
        raise TypeError(invalid(key, value, expected))
    names = tuple(str(item).strip() for item in items)
    if "" in names:
        raise ValueError(invalid(key, value, expected, " A name is empty."))
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(invalid(key, value, "each name once", f" {repeated[0]!r} is repeated."))
    return names
