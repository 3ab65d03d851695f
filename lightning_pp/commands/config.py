"""Reading LightningCLI's yaml files. Every error names the key, and nothing that matters is skipped in silence.

Each file is brought into one spelling and interpolated. jsonargparse then merges them, as it does for LightningCLI.
"""

from __future__ import annotations

import codecs
import difflib
import inspect
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.strategies import StrategyRegistry

from lightning_pp.commands.interpolation import interpolate, merged
from lightning_pp.engine.config import PARSERS
from lightning_pp.strategy.strategy import PipelineShardingStrategy
from lightning_pp.utils import parsing

_SECTIONS = ("model", "data", "optimizer", "lr_scheduler", "trainer", "seed_everything", "ckpt_path", "fit")
_TRAINER_KEYS = ("accelerator", "devices", "num_nodes", "precision", "accumulate_grad_batches", "strategy")
_USED = [("model",), ("data",), ("optimizer",), *(("trainer", key) for key in _TRAINER_KEYS)]
_READ = {*PARSERS, "start_method"}
_CLASS_KEYS = ("class_path", "init_args", "dict_kwargs")
_YAML = (".yaml", ".yml")
_PRECISIONS = ("32-true", "64-true", "16-true", "bf16-true", "16-mixed", "bf16-mixed")
_SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def read_configs(paths: Sequence[Path], notes: list[str]) -> list[dict[str, Any]]:
    """For each file, the sections that `fit` would see. `trainer` is always there."""
    files = interpolate([(path, _read_config(path)) for path in paths], _USED, notes)
    return [_with_full_paths(config, path.parent) for path, config in zip(paths, files, strict=True)]


def _read_config(path: Path) -> dict[str, Any]:
    config = _keyed(_load(path), str(path), _SECTIONS, others=True)
    config.update(_keyed(config.pop("fit", None), "fit", _SECTIONS, others=True))
    for name, section in config.items():
        if name in _SECTIONS and isinstance(section, str) and section.endswith(_YAML):
            config[name] = _with_full_paths(_load(path.parent / section), (path.parent / section).parent)
    config["trainer"] = _keyed(config.get("trainer"), "trainer", inspect.signature(Trainer).parameters)
    return config


def _with_full_paths(value: Any, folder: Path) -> Any:
    """A yaml that another names is looked for beside that one."""
    if isinstance(value, dict):
        return {key: _with_full_paths(item, folder) for key, item in value.items()}
    is_file = isinstance(value, str) and value.endswith(_YAML) and (folder / value).is_file()
    return str((folder / value).resolve()) if is_file else value


def parse_configs(parser: Any, key: str, sections: Sequence[Any]) -> Any:
    """Give a jsonargparse `parser` the files' `sections` for `key`, each as a `--config`."""
    import jsonargparse
    import yaml

    parser.add_argument("--config", action="config")
    try:
        texts = (yaml.safe_dump({key: section}, sort_keys=False) for section in sections)
        return parser.parse_args([f"--config={text}" for text in texts])
    except (jsonargparse.ArgumentError, TypeError, ValueError) as error:
        raise ValueError(
            f"`{key}` in the yaml is not valid: {error}\nCorrect it. A value that your LightningCLI links must be "
            "written out."
        ) from None


def _load(path: Path) -> Any:
    import jsonargparse
    import yaml

    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Give the yaml that you pass to LightningCLI as --config.")
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        # LightningCLI's own loader, for which 1e-3 is a number.
        return jsonargparse.get_loader("yaml")(text)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid yaml. Correct it here: {error}") from None


def _spelling(key: object) -> str:
    return parsing.spelling(str(key)) or ""


def _keyed(section: Any, where: str, known: Collection[str], *, others: bool = False) -> dict[str, Any]:
    """`section` with the `known` keys in their one spelling. With `others`, keys that resemble none are kept."""
    if not isinstance(section, dict | None):
        raise ValueError(f"`{where}` must hold `key: value` lines, but it is {section!r}. Check its indentation.")
    result: dict[str, Any] = {}
    for key, value in (section or {}).items():
        head, _, rest = str(key).partition(".")
        name, value = _spelling(head.removesuffix("+")), {rest: value} if rest else value
        if name not in known:
            close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.8 if others else 0.6)
            if close or not others:
                remedy = f"Did you mean `{close[0]}`?" if close else "Remove it, or check its indentation."
                raise ValueError(f"`{where}` has the unknown key `{key}`. {remedy}")
            name = head
        elif head.endswith("+"):  # It appends to a list.
            name += "+"
        earlier = result.get(name)
        if isinstance(earlier, str) and isinstance(value, dict):
            earlier = {"class_path": earlier}
        result[name] = merged(earlier, value)
    return result


def class_section(section: Any, where: str) -> dict[str, Any]:
    """A section as `class_path` and `init_args`. The first is missing where the user's CLI fixes the class."""
    if isinstance(section, str):
        return {"class_path": section.strip()}
    if isinstance(section, dict) and not any(_spelling(key).partition(".")[0] in _CLASS_KEYS[:2] for key in section):
        return {"init_args": section}
    return {key: value for key, value in _keyed(section, where, _CLASS_KEYS).items() if value is not None}


def strategy_options(strategies: Sequence[Any]) -> dict[str, Any] | None:
    """The options under the files' `trainer.strategy`, or None if they name another strategy in the end."""
    import jsonargparse

    name, layers, ours = "auto", list[dict[str, Any]](), PipelineShardingStrategy.__name__.lower()
    known = inspect.signature(PipelineShardingStrategy).parameters
    for strategy in strategies:
        section = class_section(
            _load(Path(strategy)) if str(strategy).endswith(_YAML) else strategy, "trainer.strategy"
        )
        earlier, name = name, _spelling(section.get("class_path", name)).rpartition(".")[2]
        if name != ours and difflib.get_close_matches(name, [ours], cutoff=0.8):
            raise ValueError(
                f"`trainer.strategy.class_path` is {section['class_path']!r}. "
                "Did you mean lightning_pp.PipelineShardingStrategy?"
            )
        layers = layers if name == earlier else []
        for key in _CLASS_KEYS[1:] if name in ("auto", ours) or _alias(name) is not None else ():
            given = _keyed(section.get(key), f"trainer.strategy.{key}", known)
            layers.append({option: value for option, value in given.items() if option.rstrip("+") in _READ})
    if (alias := {} if name in ("auto", ours) else _alias(name)) is None:
        return None
    # The strategy checks the values itself, and takes more spellings than their types say.
    parser, names = jsonargparse.ArgumentParser(exit_on_error=False), {key.rstrip("+") for it in layers for key in it}
    for key in names:
        parser.add_argument(f"--strategy.{key}", type=list[Any] | str | None if key == "split_points" else Any)
    return alias | parse_configs(parser, "strategy", list(filter(None, layers))).as_dict().get("strategy", {})


def _alias(name: str) -> dict[str, Any] | None:
    """The options that `name` stands for, if it is one of the strategy's aliases."""
    if name not in StrategyRegistry or StrategyRegistry[name]["strategy"] is not PipelineShardingStrategy:
        return None
    return {key: value for key, value in StrategyRegistry[name]["init_params"].items() if key in PARSERS}


def parse_on_gpu(key: str, value: Any) -> bool:
    """Plans are often made on a machine without GPUs, so "auto" does not look at this one."""
    name = _spelling(class_section(value, key).get("class_path", "auto")).rpartition(".")[2]
    known = ["auto", "gpu", *sorted(AcceleratorRegistry)]
    if name not in known and not name.endswith("accelerator"):
        raise ValueError(parsing.invalid(key, value, parsing.either(map(repr, known))))
    return not name.startswith("cpu")


def parse_devices(key: str, value: Any) -> int | None:
    """How many devices a node has, or None for as many as there will be."""
    if value is None or str(value).strip().lower() in ("auto", "-1"):
        return None
    if isinstance(value, str) and "," in value:
        value = [index for index in value.strip("[] ").split(",") if index.strip()]
    if isinstance(value, list | tuple) and value and all(str(index).strip().isdigit() for index in value):
        return len(value)
    return parsing.count(key, value)


def parse_precision(key: str, value: Any) -> str:
    word = _spelling(32 if value is None else value).replace("_", "-").removeprefix("torch.").removesuffix(".0")
    name = re.sub(r"^(fp|float)", "", word.replace("bfloat", "bf"))
    # Lightning reads "16" as mixed, but who writes a dtype may well mean the weights.
    if name in ("16", "bf16") and name != word:
        raise ValueError(f"`{key}` is {value!r}, which could mean two things. Use {name}-mixed or {name}-true.")
    name = _SHORT_PRECISIONS.get(name, name)
    if name not in _PRECISIONS:
        raise ValueError(f"`{key}` is {value!r}. Use one of {', '.join(_PRECISIONS)}.")
    return name


def parse_size(key: str, value: Any) -> int:
    """Bytes, from a number of them or a text with a unit."""
    if type(value) is int and value > 0:
        return value
    found = re.fullmatch(r"(\d+\.?\d*) *([kmgt])(i?)b?", str(value).strip().lower())
    if not found or not float(found[1]):
        raise ValueError(f"`{key}` is {value!r}. Use a size with its unit, such as 80GB or 24GiB.")
    return round(float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1))
