"""Rules for the source that no linter checks."""

import ast
from pathlib import Path

import pytest

import lightning_pp

ROOT = Path(lightning_pp.__file__).parent
TREES = {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in sorted(ROOT.rglob("*.py"))}
COMPAT = ("utils/torch_compat.py", "strategy/lightning_compat.py")
# Documented by Python, or an override that Lightning asks for.
NOT_PRIVATE = {
    "_replace",
    "_make",
    "_asdict",
    "_fields",
    "_getframe",
    "_current_frames",
    "_exit",
    "_configure_launcher",
}
# Of torch's objects, which share these names with fields of ours.
FOREIGN_FIELDS = {"data", "grad", "args", "requires_grad", "param_groups", "state", "__dict__"}


def nodes(tree, *kinds):
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def is_own(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls", "ctx")


def fields(tree):
    """The attributes that the classes in a tree declare."""
    found = {node.attr for node in nodes(tree, ast.Attribute) if is_own(node) and isinstance(node.ctx, ast.Store)}
    members = [member for kind in nodes(tree, ast.ClassDef) for member in kind.body]
    return found | {member.target.id for member in members if isinstance(member, ast.AnnAssign)}


ALL_FIELDS = set().union(*map(fields, TREES.values()))


def is_private(name):
    return name.startswith("_") and not name.startswith(("__", "_pp_")) and name not in NOT_PRIVATE


@pytest.mark.parametrize("file", [file for file in TREES if file not in COMPAT])
def test_private_names_of_others_are_only_in_the_compat_modules(file):
    tree = TREES[file]
    own = {node.name for node in nodes(tree, ast.FunctionDef)} | fields(tree)
    used = [node.attr for node in nodes(tree, ast.Attribute) if not is_own(node) and node.attr not in own]
    for node in nodes(tree, ast.ImportFrom, ast.Import):
        used += [part for alias in node.names for part in f"{getattr(node, 'module', '')}.{alias.name}".split(".")]
    assert list(filter(is_private, used)) == []


@pytest.mark.parametrize("file", [file for file in TREES if file not in COMPAT])
def test_a_field_is_written_by_its_own_class(file):
    """A function or class in the same file may too, as a builder does."""
    others = ALL_FIELDS - fields(TREES[file]) - FOREIGN_FIELDS
    written = [
        node for node in nodes(TREES[file], ast.Attribute) if isinstance(node.ctx, ast.Store) and not is_own(node)
    ]
    assert [f"{ast.unparse(node)} in line {node.lineno}" for node in written if node.attr in others] == []
