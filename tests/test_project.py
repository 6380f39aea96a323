"""The package as it is installed, and what its commands import."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import ROOT, SAMPLE, run, script


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [(["--help"], "torch pandas rich"), (["diagnose", SAMPLE], "torch deepspeed")],
)
def test_what_the_command_does_not_import(tmp_path, arguments, absent):
    done = run([sys.executable, "-X", "importtime", "-m", "replay", *arguments], tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "click" in imported and not imported & set(absent.split())


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_outside_the_checkout(source, tmp_path, monkeypatch):
    """The new environment borrows this one's libraries, and must keep their torch."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "replay", copy / "replay", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if source == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "copy"]):
            subprocess.run(["git", *command], cwd=copy, check=True)
        wanted = f"git+{copy.as_uri()}"
    else:
        subprocess.run(
            [sys.executable, "-m", "build", "--wheel", copy], check=True, capture_output=True
        )
        (wanted,) = copy.glob("dist/*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/replay"
    installed = run([python, "-m", "pip", "install", wanted], tmp_path)
    if not command.exists():  # pip took the borrowed development install for this one
        installed = run(
            [python, "-m", "pip", "install", "--no-deps", "--ignore-installed", wanted], tmp_path
        )
    assert command.exists() and not (site / "torch").exists(), installed.stderr
    shutil.rmtree(copy)
    assert (
        str(site) in run([python, "-c", "import replay; print(replay.__file__)"], tmp_path).stdout
    )

    run(
        [
            command,
            "capture",
            python,
            script(tmp_path, "import torch; torch.nn.Embedding(3, 1)(torch.tensor([7]))"),
        ],
        tmp_path,
    )
    assert "= 7, allowed 0..2" in run([command, "diagnose"], tmp_path).stdout
    assert (
        "dataset row 11"
        in run([command, "diagnose", SAMPLE, "--html", "page.html"], tmp_path).stdout
    )
    assert "--paper" in (tmp_path / "page.html").read_text()
