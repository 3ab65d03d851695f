"""The user's model, data and settings, from a yaml or as objects."""

from __future__ import annotations

import contextlib
import logging
import os
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from lightning_pp.commands import config
from lightning_pp.engine.config import Options, parse_options
from lightning_pp.engine.model import PartitionedModel
from lightning_pp.errors import UnsupportedError
from lightning_pp.strategy.lightning_compat import PACKAGES
from lightning_pp.strategy.spawning import parse_start_method
from lightning_pp.utils import parsing
from lightning_pp.utils.source import is_users_file

_MODELS = tuple(package.LightningModule for package in PACKAGES)
DATA_MODULES = tuple(package.LightningDataModule for package in PACKAGES)
Source = Any | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""A LightningModule, or the paths of LightningCLI's yaml files."""


@dataclass
class Project:
    """
    Attributes:
        model: Builds the model, or returns the one that the user gave.
        find_data: Imports the data's class and checks its arguments. Gives what builds the data, or gives None.
    """

    model: Callable[[], Any]
    find_data: Callable[[], Callable[[], Any]]
    options: Options
    precision: str
    on_gpu: bool
    devices: int | None
    nodes: int
    accumulation: int
    notes: list[str] = field(default_factory=list)


@contextlib.contextmanager
def open_project(
    source: Source,
    *,
    model_class: str | None,
    data_class: str | None,
    trainer: dict[str, Any],
    options: dict[str, Any],
) -> Iterator[Project]:
    """Inside, the user's modules are importable. `trainer`'s values, unless None, and `options` override the yaml's."""
    notes: list[str] = []
    paths = _paths(source)
    files = config.read_configs(paths, notes)
    flags = {key: value for file in files for key, value in file["trainer"].items()}

    def setting(parse: Callable[[str, Any], Any], key: str, default: Any = None) -> Any:
        if trainer.get(key) is not None:
            return parse(key, trainer[key])
        return parse(f"trainer.{key}", default if flags.get(key) is None else flags[key])

    def sections(key: str) -> list[Any]:
        return [file[key] for file in files if key in file]

    with _importable([os.getcwd(), *(str(path.resolve().parent) for path in paths)] if paths else []):
        written = config.strategy_options([file["trainer"].get("strategy") for file in files])
        options = {**(written or {}), **options}
        parse_start_method(options.pop("start_method", "popen"))  # It changes neither a plan nor a gradient.
        if isinstance(weight := options.get("microbatch_weight"), str) and "." in weight:
            options["microbatch_weight"] = _import("microbatch_weight", weight)
        project = Project(
            model=lambda: source,
            find_data=lambda: lambda: None,
            options=parse_options(**options),
            precision=setting(config.parse_precision, "precision"),
            on_gpu=setting(config.parse_on_gpu, "accelerator"),
            devices=setting(config.parse_devices, "devices"),
            nodes=setting(parsing.count, "num_nodes", 1),
            accumulation=setting(parsing.count, "accumulate_grad_batches", 1),
            notes=notes,
        )
        if written is None:
            notes.append("`trainer.strategy` names another strategy, whose arguments were left out.")
        if paths:
            project.model = _model_builder(sections("model"), sections("optimizer"), model_class, notes)
        if data_class or any(sections("data")):
            project.find_data = lambda: _builder("data", sections("data"), data_class, DATA_MODULES)
        yield project


def _paths(source: Source) -> list[Path]:
    if isinstance(source, _MODELS):
        if PartitionedModel.of(source) is not None:
            raise UnsupportedError("This module has been run under the strategy and is divided. Pass a new instance.")
        return []
    given: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    if not given or not all(isinstance(path, str | os.PathLike) for path in given):
        raise TypeError(f"Expected a LightningModule or the paths of LightningCLI's yaml files, but got {source!r}.")
    return [Path(path).expanduser() for path in given]


@contextlib.contextmanager
def _importable(folders: list[str]) -> Iterator[None]:
    added = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    sys.path[:0] = added
    try:
        yield
    finally:
        sys.path[:] = [folder for folder in sys.path if folder not in added]


def _import(key: str, name: str) -> Any:
    try:
        return pkgutil.resolve_name(name.strip())
    except Exception as error:
        raise ValueError(
            f"`{key}` names {name!r}, which cannot be imported: {describe(error)}. Give its full path, such as "
            "package.module.Name, from the working directory or the yaml's folder."
        ) from error


def _model_builder(
    models: list[Any], optimizers: list[Any], model_class: str | None, notes: list[str]
) -> Callable[[], Any]:
    build = _builder("model", models, model_class, _MODELS)
    sections = _class_sections("optimizer", optimizers)
    if not any("class_path" in section for section in sections):
        if sections:
            notes.append("`optimizer` has no `class_path`, so it was left out in favour of `configure_optimizers`.")
        return build
    _, parsed = _parse("optimizer", sections, (Optimizer,), skip={"params"}, instantiate=False)
    written = parsed.as_dict()["optimizer"]
    kind = _import("optimizer.class_path", written["class_path"])
    arguments = {**written.get("init_args", {}), **written.get("dict_kwargs", {})}

    def build_with_optimizer() -> Any:
        model = build()
        model.configure_optimizers = lambda: kind(model.parameters(), **arguments)
        return model

    return build_with_optimizer


def _class_sections(key: str, written: list[Any]) -> list[dict[str, Any]]:
    """Those after the last `null`, which takes back what the earlier files say."""
    start = max((index + 1 for index, section in enumerate(written) if section is None), default=0)
    return [found for section in written[start:] if (found := config.class_section(section, key))]


def _builder(key: str, written: list[Any], fixed: str | None, bases: tuple[type, ...]) -> Callable[[], Any]:
    sections = _class_sections(key, written)
    named = [str(section["class_path"]) for section in sections if "class_path" in section]
    if fixed is not None:
        kind = _import(f"--{key}", fixed)
        if not (isinstance(kind, type) and issubclass(kind, bases)):
            raise ValueError(f"`--{key}` names {fixed!r}. Name a subclass of {bases[0].__name__}.")
        sections, bases = [{"class_path": fixed.strip()}, *sections], (kind,)
    elif not named:
        raise ValueError(
            f"The yaml has no `{key}.class_path`. Add it or, if your LightningCLI fixes the class, name it with "
            f"`--{key} package.module.Class` (in Python, `{key}_class=`)."
        )
    else:
        _import(f"{key}.class_path", named[-1])
    parser, parsed = _parse(key, sections, bases)
    # jsonargparse has renamed this method.
    instantiate = getattr(parser, "instantiate", None) or parser.instantiate_classes
    return lambda: instantiate(parsed)[key]


def _parse(key: str, sections: list[dict[str, Any]], bases: tuple[type, ...], **how: Any) -> tuple[Any, Any]:
    """Merge, convert and check the arguments as LightningCLI does, which also imports the classes that they name."""
    import jsonargparse

    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(bases, key, fail_untyped=False, required=True, **how)
    return parser, config.parse_configs(parser, key, sections)


def describe(error: BaseException) -> str:
    """An error in the user's code, with the last place in that code that it passed."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return "\n".join([f"{type(error).__name__}: {str(error).rstrip('.')}{place}", *getattr(error, "__notes__", [])])


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """What Lightning and torch log would be about a Trainer and tensors that the user never made."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
