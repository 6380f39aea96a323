"""The set-up's choice of torch's build, with the real pip, on indexes of empty wheels in a
folder."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="elsewhere, the default build is for the CPU"
)


def index_of(folder, *versions):
    (folder / "torch").mkdir(parents=True)
    links = []
    for version in versions:
        name = f"torch-{version}-py3-none-any.whl"
        with zipfile.ZipFile(folder / "torch" / name, "w") as wheel:
            info = f"torch-{version}.dist-info"
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
            )
            wheel.writestr(
                f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            )
            wheel.writestr(f"{info}/RECORD", "")
        links.append(f'<a href="{name}">{name}</a>')
    (folder / "torch" / "index.html").write_text("\n".join(links))
    return folder.as_uri()


@pytest.mark.parametrize(
    ("by_default", "from_its_makers", "installed"),
    [
        (["2.13.0", "2.13.0+cpu"], [], "2.13.0+cpu"),
        (["2.13.0"], ["2.13.0+cpu"], "2.13.0+cpu"),
        (["2.13.0"], [], "2.13.0"),
    ],
    ids=["at hand", "from its makers", "nowhere"],
)
def test_the_cpu_build_is_taken_where_there_is_one(
    tmp_path, by_default, from_its_makers, installed
):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    environment["PIP_CONFIG_FILE"] = os.devnull
    environment["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"
    environment["PIP_INDEX_URL"] = index_of(tmp_path / "default", *by_default)
    environment["PIP_TARGET"] = str(tmp_path / "site")
    makers = index_of(tmp_path / "makers", *from_its_makers)
    command = [sys.executable, ROOT / "tools" / "install_torch.py", "torch==2.13.0", makers]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert (tmp_path / "site" / f"torch-{installed}.dist-info").exists()
    assert ("will skip" in done.stdout) == (installed == "2.13.0")
