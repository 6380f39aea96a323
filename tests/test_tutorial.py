"""The tutorial's commands, typed in its order, print what it shows. `...` stands for any lines."""

import re
import shlex
import shutil

from tests.support import ROOT, SIMGPU, run

PAGE = (ROOT / "docs" / "tutorial.md").read_text()
EXAMPLE = ROOT / "examples" / "tutorial"


def test_the_page_shows_the_examples_own_script():
    assert f"```python\n{(EXAMPLE / 'train.py').read_text()}```" in PAGE


def test_each_command_prints_what_the_page_shows(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "tutorial")
    blocks = re.findall(r"```console\n\$ (.*?)\n(.*?)```", PAGE, re.DOTALL)
    assert len(blocks) == 6
    for command, shown in blocks:
        done = run(shlex.split(command.replace("python", shlex.join(["python", SIMGPU]))), folder)
        pattern = "(?:.*\n)*".join(map(re.escape, shown.split("...\n")))
        assert re.fullmatch(pattern, done.stdout or done.stderr), (
            command,
            done.stdout,
            done.stderr,
        )
