"""Real Jupyter kernels."""

import shutil

import nbformat
from nbclient import NotebookClient

from tests.support import CUDALIKE, ROOT, SAMPLE, free_port

MODEL = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(9, 2)

    def forward(self, ids):
        return self.embed(ids).sum()

loader = torch.utils.data.DataLoader(torch.arange(12).view(12, 1), batch_size=2)
"""
DEAD_CONTEXT = f"import runpy; runpy.run_path({CUDALIKE!r})['install']()"


def execute(cells, folder):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=300, allow_errors=True, resources={"metadata": {"path": str(folder)}}).execute()
    return [str(cell.outputs) for cell in notebook.cells]


def test_a_cell_crashes_the_kernel_restarts_and_the_capture_is_found(tmp_path):
    outputs = execute(
        [
            f"{DEAD_CONTEXT}\n%load_ext replay\n{MODEL}\ncall = torch.nn.Module.__call__",
            "%%replay elsewhere --last 3\nmodel = Net()\nfor ids in loader:\n    model(ids).item()",
            "torch.nn.Module.__call__ is call",
        ],
        tmp_path,
    )
    assert "restart the kernel" in outputs[1] and "device-side assert" in outputs[1] and "True" in outputs[2]
    typed = "commands = iter(['p operand.tolist()', 'q'])\n"
    typed += "get_ipython().kernel.raw_input = lambda prompt='': next(commands)"
    outputs = execute(
        ["import replay; crash = replay.load(); crash", "crash.diagnose()", typed, "crash.debug()"], tmp_path
    )
    assert "3 batches on 1 rank" in outputs[0]
    assert all(part in outputs[1] for part in ("text/html", "text/plain", "dataset row 9", "A device-side assert"))
    assert "[[8], [9]]" in outputs[3]


def test_notebook_launcher(tmp_path):
    launch = f"""
import os, replay
from accelerate import notebook_launcher

def train():
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(Net())
    for ids in loader:
        model(ids * torch.distributed.get_rank()).backward()

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
with replay.capture():
    notebook_launcher(train, num_processes=2, use_port="{free_port()}")
"""
    show = (
        "found = replay.load().diagnose(); print(found.fault.rank, found.fault.module, found.samples[0].dataset_index)"
    )
    assert "1 embed 9" in execute([MODEL, launch, show], tmp_path)[2]


def test_the_example_notebook(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "captures" / SAMPLE.name)
    (tmp_path / "examples").mkdir()
    notebook = nbformat.read(ROOT / "examples" / "post-mortem.ipynb", 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(tmp_path / "examples")}}).execute()
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert "REPRODUCED" in shown and "PASSES" in shown
