"""`replay.explain()`, in this process and in a real Jupyter kernel whose simulated device is
dead."""

import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

import replay
from tests.logs.pieces import ASSERT, ERROR, explain, traceback
from tests.support import ROOT, SIMGPU, skip_without_its_device

LOG = ASSERT + traceback()


def test_text_bytes_and_paths_give_the_json_keys_as_attributes(tmp_path):
    path = tmp_path / "job.log"
    path.write_text(LOG)
    expected = explain(LOG).to_json()
    for source in (LOG, LOG.encode("utf-16"), path, str(path), [path]):
        result = replay.explain(source)
        assert result.to_json() == expected
        assert all(hasattr(result, key) for key in expected)
    assert replay.explain(tmp_path).ops == expected["ops"]
    assert replay.explain(ERROR).is_device_assert


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("slurm-12.out", "neither a file"),
        ("", "empty"),
        (7, "this int"),
        ([], "this list"),
        (b"\1\2\3", "binary"),
    ],
)
def test_bad_input_names_the_cause(source, message):
    with pytest.raises(replay.ReplayError, match=message):
        replay.explain(source)


def test_without_an_exception(monkeypatch):
    monkeypatch.delattr(sys, "last_value", raising=False)
    with pytest.raises(replay.ReplayError, match="no exception"):
        replay.explain()


def test_the_exception_being_handled_comes_before_the_last_one(monkeypatch):
    monkeypatch.setattr(sys, "last_value", KeyError("old"), raising=False)
    assert replay.explain().failure_line == "KeyError: old"
    try:
        raise RuntimeError("CUDA error: device-side assert triggered")
    except RuntimeError:
        result = replay.explain()
    assert (result.is_device_assert, result.blamed.file, result.in_notebook) == (
        True,
        __file__,
        False,
    )


def test_an_assert_behind_another_exception_and_nothing_in_it_is_printed():
    class Tensor:
        def __repr__(self):
            pytest.fail("this would read the device")

    with pytest.raises(ValueError) as raised:
        try:
            raise RuntimeError("CUDA error: device-side assert triggered")
        except RuntimeError:
            raise ValueError("bad batch", Tensor()) from None
    assert replay.explain(raised.value).is_device_assert


def test_the_views_keep_the_logs_text_as_text():
    result = replay.explain(
        ASSERT + traceback("x = '<script>alert(1)</script>{{ 7 * 7 }}'.item()", file="<img>.py")
    )
    assert "&lt;script&gt;alert(1)&lt;/script&gt;{{ 7 * 7 }}" in result._repr_html_()
    assert "<script" not in result._repr_html_() and "<img" not in result._repr_html_()
    assert repr(result).startswith(
        "DEVICE-SIDE ASSERT: most likely in embedding"
    ) and "<script>" in repr(result)


def test_it_imports_neither_torch_nor_pandas():
    code = (
        f"import replay, sys; replay.explain({LOG!r})._repr_html_(); "
        f"print({{'torch', 'pandas'}} & set(sys.modules))"
    )
    assert (
        subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT
        ).stdout
        == "set()\n"
    )


CELLS = {
    "setup": f"""
import sys
sys.path.insert(0, {str(ROOT / "tests/simgpu")!r})
import simgpu, torch
simgpu.install()

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(9, 2)

    def forward(self, ids):
        return self.embed(ids).sum()

def step(ids):
    loss = model(ids.cuda())
    return loss.item()

model = Net().cuda()
""",
    "crash": "import time\ntry:\n    step(torch.tensor([9]))\nfinally:\n    time.sleep(1)  # "
    "stderr comes late",
    "explain": "import replay\nbefore = simgpu.counts()\nresult = replay.explain()\nresult",
    "facts": "print(simgpu.counts() == before, result.is_device_assert, result.traceback_misleading, "
    "result.ops[:1])",
    "try again": "torch.zeros(1).cuda()",
    "explain again": "replay.explain()",
    "on the cpu": "Net()(torch.tensor([9]))",
    "explain both": "replay.explain()",
}


def test_in_a_kernel_whose_device_is_dead(tmp_path, monkeypatch):
    skip_without_its_device([SIMGPU])
    monkeypatch.delenv(
        "PYTEST_CURRENT_TEST"
    )  # under pytest, ipykernel leaves the driver's stderr out of the cells
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    NotebookClient(
        notebook, timeout=300, allow_errors=True, resources={"metadata": {"path": str(tmp_path)}}
    ).execute()
    last = {name: cell.outputs[-1] for name, cell in zip(CELLS, notebook.cells) if cell.outputs}

    assert last["facts"].text == "True True True ['embedding']\n"
    for view in ("text/plain", "text/html"):
        shown = last["explain"].data[view]
        for part in (
            "Cell In[1], line ",
            "return loss.item()",
            "replay.preflight(model, loader)",
            "%replay on",
        ):
            assert part in shown
    assert "device-side assert" in last["try again"].evalue
    again = last["explain again"].data["text/plain"]
    assert (
        "CUDA died in Cell In[2]" in again
        and "return loss.item()" in again
        and "torch.zeros" not in again
    )
    both = last["explain both"].data["text/plain"]
    assert "index out of range in self" in both and "return self.embed(ids).sum()" in both
