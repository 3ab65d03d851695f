"""Importing the package patches one function, a fit leaves no patch behind, and the manual lists them all."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_pp.utils.patching import Patch
from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.training import loader, make_trainer

pytestmark = pytest.mark.torch_versions
ROOT = Path(__file__).parents[2]

FUNCTIONS = """
import sys, types
import lightning.pytorch, pytorch_lightning, torch, torch._dynamo, torch.utils.checkpoint, torchmetrics

def functions():
    "Every function and method of torch's, Lightning's and Python's own, and the kernels of the operator that we hook."
    packages = ("torch", "lightning", "pytorch_lightning", "torchmetrics", "builtins", "io")
    owners = {name: module for name, module in list(sys.modules.items()) if name.partition(".")[0] in packages}
    fields = {name: dict(object.__getattribute__(module, "__dict__")) for name, module in owners.items()}
    classes = {value for each in fields.values() for value in each.values() if issubclass(type(value), type)}
    fields.update({kind: dict(vars(kind)) for kind in classes})
    code = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, classmethod, staticmethod)
    found = {(owner, k): v for owner, each in fields.items() for k, v in each.items() if type(v) in code}
    return found, torch._C._dispatch_dump("aten::_has_compatible_shallow_copy_type")

def changes(before):
    known = {owner for owner, _ in before}
    now = {key: value for key, value in functions()[0].items() if key[0] in known}
    return sorted(str(key) for key in {*before, *now} if before.get(key) is not now.get(key))
"""


def test_importing_patches_only_the_loader_of_checkpoint_folders():
    script = "before, kernels = functions(); import lightning_pp; print(changes(before), kernels == functions()[1])"
    done = subprocess.run(
        [sys.executable, "-c", FUNCTIONS + script], capture_output=True, text=True, timeout=120, cwd=ROOT
    )
    loaders = [str((f"{package}.core.saving", "pl_load")) for package in ("lightning.pytorch", "pytorch_lightning")]
    assert done.stdout.strip() == f"{loaders} True", done.stderr


def changes_by_a_fit():
    def fit(**flags):
        make_trainer(**flags).fit(Stack(), loader(regression(2)))

    exec(FUNCTIONS, scope := {})
    fit(strategy="ddp")  # torch and Lightning patch a few things of their own.
    before, _ = scope["functions"]()
    during = []
    fit(callbacks=[LambdaCallback(on_train_epoch_end=lambda *_: during.extend(scope["changes"](before)))])
    gc.collect()  # One patch lasts as long as the divided model.
    return during, scope["changes"](before)


def test_a_fit_undoes_its_patches():
    for during, after in launch(2, changes_by_a_fit):
        assert any("__setattr__" in change for change in during) and after == []


def test_the_manual_lists_every_patch():
    page = (ROOT / "docs" / "patches.md").read_text()
    assert [patch.name for patch in Patch if f"| `{patch.name}` |" not in page] == []
