"""The user's model, data and settings, from a yaml or as objects."""

from __future__ import annotations

import contextlib
import logging
import os
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from lightning_pp.commands import config
from lightning_pp.engine.config import Options, parse_options
from lightning_pp.engine.model import PartitionedModel
from lightning_pp.errors import UnsupportedError
from lightning_pp.strategy.lightning_compat import PACKAGES
from lightning_pp.utils import parsing
from lightning_pp.utils.source import is_users_file

_MODELS = tuple(package.LightningModule for package in PACKAGES)
DATA_MODULES = tuple(package.LightningDataModule for package in PACKAGES)


@dataclass
class Project:
    """`model` and `data` build their objects when called, or return those that the user gave."""

    model: Callable[[], Any]
    data: Callable[[], Any]
    options: Options
    precision: str
    devices: int | None
    nodes: int
    accumulation: int
    notes: list[str] = field(default_factory=list)


@contextlib.contextmanager
def open_project(
    source: Any,
    *,
    model_class: str | None,
    data_class: str | None = None,
    with_data: bool,
    trainer: dict[str, Any],
    options: dict[str, Any],
) -> Iterator[Project]:
    """Inside, the user's modules are importable. `trainer`'s values, unless None, and `options` override the yaml's."""
    sections: dict[str, Any]
    if isinstance(source, _MODELS):
        if PartitionedModel.of(source) is not None:
            raise UnsupportedError("This module has been run under the strategy and is divided. Pass a new instance.")
        sections, folders = {"trainer": {}}, []
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        sections, folders = config.read_config(path), [os.getcwd(), str(path.resolve().parent)]
    else:
        raise TypeError(f"Expected a LightningModule or the path of a LightningCLI yaml, but got {source!r}.")

    def setting(parse: Callable[[str, Any], Any], key: str, default: Any = None) -> Any:
        if trainer.get(key) is not None:
            return parse(key, trainer[key])
        value = sections["trainer"].get(key)
        return parse(f"trainer.{key}", default if value is None else value)

    with _importable(folders):
        written = config.strategy_options(sections["trainer"].get("strategy"))
        options = {**(written or {}), **options}
        if isinstance(weight := options.get("microbatch_weight"), str) and "." in weight:
            options["microbatch_weight"] = _import("microbatch_weight", weight)
        project = Project(
            model=lambda: source,
            data=lambda: None,
            options=parse_options(**options),
            precision=setting(config.parse_precision, "precision"),
            devices=setting(config.parse_devices, "devices"),
            nodes=setting(parsing.count, "num_nodes", 1),
            accumulation=setting(parsing.count, "accumulate_grad_batches", 1),
        )
        if written is None:
            project.notes.append("`trainer.strategy` names another strategy, whose arguments were left out.")
        if folders:
            project.model = _model_builder(sections, model_class, project.notes)
        if with_data and (data_class or sections.get("data")):
            project.data = _builder("data", sections.get("data"), data_class, DATA_MODULES)
        yield project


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


def _model_builder(sections: dict[str, Any], model_class: str | None, notes: list[str]) -> Callable[[], Any]:
    build = _builder("model", sections.get("model"), model_class, _MODELS)
    section = config.class_section(sections.get("optimizer"), "optimizer")
    if "class_path" not in section:
        if section:
            notes.append("`optimizer` has no `class_path`, so it was left out in favour of `configure_optimizers`.")
        return build
    _, parsed = _parse("optimizer", section, (Optimizer,), skip={"params"}, instantiate=False)
    written = parsed.as_dict()["optimizer"]
    kind = _import("optimizer.class_path", written["class_path"])
    arguments = {**written.get("init_args", {}), **written.get("dict_kwargs", {})}

    def build_with_optimizer() -> Any:
        model = build()
        model.configure_optimizers = lambda: kind(model.parameters(), **arguments)
        return model

    return build_with_optimizer


def _builder(key: str, section: Any, fixed: str | None, bases: tuple[type, ...]) -> Callable[[], Any]:
    section = config.class_section(section, key)
    if fixed is not None:
        kind = _import(f"--{key}", fixed)
        if not (isinstance(kind, type) and issubclass(kind, bases)):
            raise ValueError(f"`--{key}` names {fixed!r}. Name a subclass of {bases[0].__name__}.")
        section, bases = {"class_path": fixed.strip(), **section}, (kind,)
    elif "class_path" not in section:
        raise ValueError(
            f"The yaml has no `{key}.class_path`. Add it or, if your LightningCLI fixes the class, name it with "
            f"`--{key} package.module.Class` (in Python, `{key}_class=`)."
        )
    else:
        _import(f"{key}.class_path", str(section["class_path"]))
    parser, parsed = _parse(key, section, bases)
    # jsonargparse has renamed this method.
    instantiate = getattr(parser, "instantiate", None) or parser.instantiate_classes
    return lambda: instantiate(parsed)[key]


def _parse(key: str, section: dict[str, Any], bases: tuple[type, ...], **how: Any) -> tuple[Any, Any]:
    """Convert and check the arguments as LightningCLI does, which also imports the classes that they name."""
    import jsonargparse

    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(bases, key, fail_untyped=False, required=True, **how)
    try:
        return parser, parser.parse_object({key: section})
    except (jsonargparse.ArgumentError, TypeError, ValueError) as error:
        raise ValueError(
            f"`{key}` in the yaml is not valid: {error}\nCorrect it. A value that your LightningCLI links or "
            "interpolates must be written out."
        ) from None


def describe(error: BaseException) -> str:
    """An error in the user's code, with the last place in that code that it passed."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return "\n".join([f"{type(error).__name__}: {str(error).rstrip('.')}{place}", *getattr(error, "__notes__", [])])


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Lightning's advice would be about a Trainer that the user never made."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
