"""The package works when installed outside the checkout, from a wheel and from a git URL."""

import configparser
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.utils.scripts import ROOT, run, train_script

# The dependencies and the build backend are this environment's, so that the tests download nothing.
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
# What Lightning and gloo print under DDP as well.
BANNER = re.compile(
    r"[GT]PU available: .*|.*Tip: .*|Initializing distributed: .*|-+|distributed_backend=gloo"
    r"|All distributed processes registered.*|`Trainer.fit` stopped: .*|.*is connected to \d+ peer ranks.*"
    r"|.*GPU available but not used.*|"
)
PLAN_LINE = re.compile(r"lightning_pp: .*|  (pipeline rank \d|\d+ micro-batch|Batches are cut|A dataset|For a batch).*")


def pip(*args, cwd):
    return run(sys.executable, "-m", "pip", *args, *OFFLINE, cwd=cwd)


@pytest.fixture
def source(tmp_path):
    """A copy of the project, because a build leaves files in the folder that it builds."""
    copy = tmp_path / "source"
    for folder in ("lightning_pp", "tests", "examples"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", "runs"))
    for path in [ROOT / "pyproject.toml", ROOT / "README.md", ROOT / ".gitignore", *ROOT.glob("LICENSE*")]:
        shutil.copy(path, copy)
    return copy


def package_files(folder):
    paths = (path for path in (folder / "lightning_pp").rglob("*") if path.suffix in (".py", ".typed"))
    return {path.relative_to(folder).as_posix() for path in paths}


@pytest.mark.slow
def test_wheel_trains_through_lightnings_launcher(source, tmp_path):
    target = tmp_path / "target"
    pip("wheel", source, "--wheel-dir", tmp_path, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == package_files(source)
    pip("install", wheel, "--target", target, cwd=tmp_path)

    output, results = train_script(tmp_path, PYTHONPATH=target, PYTHONUTF8=1)

    for result in results:
        assert result["environment"] == "LightningEnvironment"
        assert result["files"] and all(Path(file).is_relative_to(target) for file in result["files"])
    assert not [line for line in output.splitlines() if not (BANNER.fullmatch(line) or PLAN_LINE.fullmatch(line))]


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
@pytest.mark.slow
def test_git_url_gives_the_package_and_its_command(source, tmp_path):
    target = tmp_path / "target"
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run(*git, *command, cwd=source)
    pip("install", f"git+{source.as_uri()}", "--target", target, cwd=tmp_path)

    assert package_files(target) == package_files(source)
    entry_points = configparser.ConfigParser()
    entry_points.read(target.glob("lightning_pp-*.dist-info/entry_points.txt"))
    assert list(entry_points["console_scripts"]) == ["lightning-pp"]
    output = run(target / "bin" / "lightning-pp", "--help", cwd=tmp_path, PYTHONPATH=target, PYTHONVERBOSE=1)
    assert "usage: lightning-pp" in output
    assert str(target / "lightning_pp" / "cli.py") in output
