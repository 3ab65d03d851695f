"""`${...}` in yaml files, which LightningCLI resolves with OmegaConf if its `parser_mode` says so."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_pp.utils.trees import leaves

Keys = tuple[str, ...]


def interpolate(
    files: Sequence[tuple[Path, dict[str, Any]]], used: Sequence[Keys], notes: list[str]
) -> list[dict[str, Any]]:
    """The files with their `used` parts resolved. Other parts may need resolvers that only the user's CLI has.

    In the mode "omegaconf" a file refers to itself, and in "omegaconf+" to all files merged. The second is taken only
    if the first fails.
    """
    configs = [config for _, config in files]
    wanted = [(i, keys) for i, config in enumerate(configs) for keys in used if _refers(_at(config, keys))]
    if not wanted:
        return configs
    try:
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException
    except ImportError:
        raise ValueError(
            f"`{'.'.join(wanted[0][1])}` in {files[wanted[0][0]][0]} has `${{...}}`, which needs OmegaConf. "
            "Run `pip install omegaconf`, or write the value out."
        ) from None

    def resolved(contexts: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        results = copy.deepcopy(configs)

        def resolve(index: int, keys: Keys, value: Any) -> Any:
            if isinstance(value, dict):
                return {key: resolve(index, (*keys, key), item) for key, item in value.items()}
            if not _refers(value):
                return value
            context = merged(contexts[index], _nested(keys, value))  # In its place, since it may be relative.
            try:
                found = _at(OmegaConf.create(context, flags={"allow_objects": True}), keys)
                return OmegaConf.to_container(found, resolve=True) if OmegaConf.is_config(found) else found
            except OmegaConfBaseException as error:
                raise ValueError(
                    f"`{'.'.join(map(str, keys))}` in {files[index][0]} cannot be interpolated: "
                    f"{str(error).splitlines()[0]}. Correct it, or write the value out."
                ) from None

        for index, keys in wanted:
            _at(results[index], keys[:-1])[keys[-1]] = resolve(index, keys, _at(configs[index], keys))
        return results

    together = [functools.reduce(merged, configs)] * len(configs)
    try:
        alone = resolved(configs)
    except ValueError:
        return resolved(together)
    with contextlib.suppress(ValueError):
        if resolved(together) != alone:
            notes.append(
                "A `${...}` refers to a value that a later file changes. It was given its own file's value, as under "
                'parser_mode="omegaconf". If your CLI has "omegaconf+", pass the output of its `--print_config`.'
            )
    return alone


def merged(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict):
        return {**earlier, **{key: merged(earlier.get(key), value) for key, value in later.items()}}
    return later


def _refers(value: Any) -> bool:
    return any("${" in text for text in leaves(value, str))


def _at(tree: Any, keys: Keys) -> Any:
    return functools.reduce(lambda inner, key: inner.get(key), keys, tree)


def _nested(keys: Keys, value: Any) -> Any:
    return {keys[0]: _nested(keys[1:], value)} if keys else value
