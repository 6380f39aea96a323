"""Real Jupyter kernels."""

import os
import re
import shutil
from types import SimpleNamespace

import nbformat
import pytest
from nbclient import NotebookClient

import replay
from replay.store.capture import is_paused, open_capture
from tests.kernels import DEVICE, kernel_in
from tests.support import (
    CUDALIKE,
    DEVICE_ENVIRONMENT,
    HAS_GPU,
    JOB_ENVIRONMENT,
    ROOT,
    SAMPLE,
    free_port,
    skip_without_its_device,
)

pytestmark = pytest.mark.xdist_group("notebooks")

DATA = """
import torch, replay
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

ids, labels = torch.arange(240).view(40, 6) % 50, torch.arange(40) % 5
ids[13, 2], ids[30, 1] = 50, 57
loader = DataLoader(TensorDataset(ids, labels), 4)
"""
NET = """class Net(torch.nn.Module):
    def __init__(self, rows=50, classes=5):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(rows, 8), torch.nn.Linear(8, classes)

    def forward(self, ids):
        hidden = self.embed(ids)  # password="PLANTED"
        return self.head(hidden.mean(1))
"""
TRAIN = """for x, y in batches:
    loss = F.cross_entropy(model(x.cuda()), y.cuda())
    loss.backward()
"""
A_TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \S+"


@pytest.fixture(scope="module")
def dead(tmp_path_factory):
    """A kernel whose context died under `%replay on`, in a loop over an iterator that is older than
    that.
    """
    folder = tmp_path_factory.mktemp("dead")
    with kernel_in(folder, on_device=True) as kernel:
        kernel.run(DATA + "batches = iter(loader); next(batches)")
        defined = kernel.run(NET)
        kernel.run("%load_ext replay\n%replay on")
        kernel.run("model = Net().cuda(); model(ids[:2].cuda())")
        crashed = kernel.run(TRAIN, fails=True)
        kernel.run("crash = replay.load()")
        yield SimpleNamespace(kernel=kernel, folder=folder, defined=defined, crashed=crashed)


@pytest.mark.gpu
def test_a_cell_that_asserts_shows_its_diagnosis_below_its_traceback(dead):
    cell = dead.crashed
    kinds = [output.output_type for output in cell.outputs if output.output_type != "stream"]
    assert kinds == ["error", "display_data"] and "device-side assert" in cell.error
    for view in (cell.text, cell.html):
        assert (
            "REPRODUCED" in view and "dataset row 13" in view and "hidden = self.embed(ids)" in view
        )
        assert re.search(rf"{dead.defined.name.replace('[', '.')}, line 7, in (Net.)?forward", view)
        assert re.search(rf"{A_TIME}, in {re.escape(cell.name)}", view) and "ipykernel_" not in view
    assert f"{cell.name} began at batch 1" in cell.text and "crash.scan(loader)" in cell.text
    assert not any(b"PLANTED" in path.read_bytes() for path in dead.folder.rglob("*.safetensors"))


@pytest.mark.gpu
@pytest.mark.parametrize("start", ["", "%%replay\n", "with replay.capture():\n    "])
def test_a_rerun_in_a_dead_kernel_leaves_no_false_trail(dead, start):
    again = dead.kernel.run(start + "for x, y in loader: model(x.cuda())", fails=True)
    assert (
        again.text.count("CUDA was already dead") == 1
        and dead.crashed.name in again.text
        and not again.html
    )
    assert open_capture([dead.folder / "crash_dir"]).attempts == 1
    shown = dead.kernel.run("replay.load()")
    assert all(
        re.search(rf"{A_TIME}.*, in {re.escape(dead.crashed.name)}", v)
        for v in (shown.text, shown.html)
    )


@pytest.mark.gpu
def test_from_the_culprit_to_a_checked_fix_in_the_dead_kernel(dead):
    run, value = dead.kernel.run, dead.kernel.value
    assert value("crash.samples.query('culprit').dataset_index.tolist()") == [13]
    narrow = run("crash.check(model=Net(58, classes=2))").text
    assert narrow.startswith(f"STILL FAILS: the loop's nll_loss at {dead.crashed.name}, line 2")

    scan = run("found = crash.scan(loader)")
    assert "from 50 to 58" in scan.text and value("found.dataset_index.tolist()") == [13, 30]
    assert "<progress value=" in scan.updates[0]["text/html"] and scan.updates[-1] == {
        "text/plain": ""
    }
    assert not re.search(r"\\r|\\x1b|Scanning", str(scan.outputs))
    assert "torch.nn.Embedding(58, ...)" in run("crash.diagnose()").text


@pytest.mark.gpu
@pytest.mark.slow
def test_after_a_restart_the_debugger_opens_in_the_cell(dead):
    with kernel_in(dead.folder) as kernel:
        kernel.run("%load_ext replay\n%replay on")
        kernel.run(
            "import torch, replay; torch.nn.Linear(1, 1)(torch.ones(1))"
        )  # this must not hide the crash
        assert (
            f"{dead.defined.name}, line 7"
            in kernel.run("crash = replay.load(); crash.diagnose()").text
        )
        said = kernel.run(
            "crash.debug()", typed=["p 'seen', ids[1, 2].item(), operand.shape[0], bound", "q"]
        ).text
        assert (
            f"> {dead.defined.name}(7)forward()" in said
            and "----> 7 hidden = self.embed(ids)" in said
        )
        assert "('seen', 50, 4, 50)" in said
        kernel.run("%replay off")
    assert open_capture([dead.folder / "crash_dir"]).attempts == 1


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--no-sync"])
def test_an_assert_that_no_line_of_the_cell_reports(tmp_path, flags):
    """The batch is fetched in one cell and used in the next, which ends before the GPU gets to
    it."""
    with kernel_in(tmp_path, on_device=True) as kernel:
        kernel.run(f"{DATA}{NET}model = Net().cuda()\n%load_ext replay\n%replay on {flags}")
        assert not kernel.run(
            "Net()(ids)", fails=True
        ).text  # on the CPU, where its traceback is exact
        kernel.run("for n, (x, y) in zip(range(3), loader): model(x.cuda())")
        assert [is_paused(rank) for rank in tmp_path.glob("crash_dir/*/rank-*")] == [True]
        kernel.run("x, y = next(iter(DataLoader(loader.dataset, 4, sampler=[0, 30])))")
        cell = kernel.run("scores = model(x.cuda())")
    assert (
        "REPRODUCED" in cell.text
        and "dataset row 30" in cell.text
        and "A device-side assert" in cell.text
    )


@pytest.mark.skipif(HAS_GPU, reason="only the simulated device counts syncs")
@pytest.mark.slow
def test_a_block_under_no_sync_adds_none_and_still_sees_a_late_assert(tmp_path):
    with kernel_in(tmp_path, on_device=True) as kernel:
        kernel.run(
            f"{DATA}{NET}model, x = Net().cuda(), ids.cuda(); syncs = simgpu['counts']()['syncs']"
        )
        assert not kernel.run("with replay.capture(no_sync=True): model(x[:4])").text
        assert (
            kernel.value("simgpu['counts']()['syncs'] - syncs") == 0
            and not (tmp_path / "crash_dir").exists()
        )
        assert (
            "restart the kernel" in kernel.run("with replay.capture(no_sync=True): model(x)").text
        )
        assert kernel.value("replay.load().diagnose().fault.value") == 50


@pytest.mark.slow
def test_cells_on_the_cpu_and_a_kernel_that_is_killed(tmp_path):
    with kernel_in(tmp_path) as kernel:
        kernel.run(
            f"%load_ext replay\n%replay on\n{DATA.replace(', replay', '')}{NET}model = Net()"
        )
        refused = kernel.run("for x, y in loader: model(x)", fails=True)
        assert "dataset row 13" in refused.text and "CUDA context" not in refused.text
        assert refused.name in kernel.run("replay.load()").text
        last = kernel.run("model(ids[:2]); import os")
        kernel.die_in("model(ids[2:4]); os.kill(os.getpid(), 9)")
    assert f"in Cell In[{last.number + 1}]" in repr(replay.load(tmp_path / "crash_dir"))


@pytest.mark.gpu
@pytest.mark.slow
def test_guarded_cells_older_workers_and_switching_off(tmp_path):
    with kernel_in(tmp_path, on_device=True) as kernel:
        kernel.run(f"{DATA}{NET}model, call = Net(58, classes=4).cuda(), torch.nn.Module.__call__")
        kernel.run(
            "batches = DataLoader(loader.dataset, 4, num_workers=1, persistent_workers=True); "
            "list(batches);"
        )
        kernel.run("%load_ext replay\n%replay on --guard")
        assert not kernel.run("model(ids[:1].cuda()); undefined", fails=True).text
        kernel.run("!rm -r crash_dir")

        timed = kernel.run(f"%%time\n\n{TRAIN}", fails=True)
        assert (
            f"{timed.name}, line 4 loss = F.cross_entropy(" in timed.text
            and "dataset row 4" in timed.text
        )
        said = kernel.run("replay.load().debug()", typed=["p operand.tolist()", "q"]).text
        assert f"> {timed.name}(4)<module>()" in said and "[4, 0, 1, 2]" in said

        block = kernel.run(f"%%replay elsewhere --guard\n{TRAIN}", fails=True)
        assert (
            f"{block.name}, line 3" in block.text and open_capture([tmp_path / "elsewhere"]).batches
        )
        kernel.run("model(ids[:1].cuda())")
        assert (
            "elsewhere" in kernel.run("replay.load()").text
            and "crash_dir" in kernel.run("%replay").text
        )
        assert all(
            "UsageError" in kernel.run(f"%replay {words}").text
            for words in ("maybe", "on --last 0", "on -x")
        )
        assert kernel.value("%replay off\ntorch.nn.Module.__call__ is call")
    assert open_capture([tmp_path / "crash_dir"]).attempts == 1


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
    NotebookClient(
        notebook, timeout=300, allow_errors=True, resources={"metadata": {"path": str(folder)}}
    ).execute()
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
    assert (
        "restart the kernel" in outputs[1]
        and "device-side assert" in outputs[1]
        and "True" in outputs[2]
    )
    typed = "commands = iter(['p operand.tolist()', 'q'])\n"
    typed += "get_ipython().kernel.raw_input = lambda prompt='': next(commands)"
    outputs = execute(
        ["import replay; crash = replay.load(); crash", "crash.diagnose()", typed, "crash.debug()"],
        tmp_path,
    )
    assert "3 batches on 1 rank" in outputs[0]
    assert all(
        part in outputs[1]
        for part in ("text/html", "text/plain", "dataset row 9", "A device-side assert")
    )
    assert "[[8], [9]]" in outputs[3]


@pytest.mark.slow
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
        "found = replay.load().diagnose(); print(found.fault.rank, found.fault.module, "
        "found.samples[0].dataset_index)"
    )
    assert "1 embed 9" in execute([MODEL, launch, show], tmp_path)[2]


@pytest.mark.parametrize(
    ("setup", "environment", "error"),
    [
        pytest.param(
            DEVICE, DEVICE_ENVIRONMENT, "device-side assert", marks=pytest.mark.gpu, id="cuda"
        ),
        pytest.param("", {}, "index out of range", marks=pytest.mark.slow, id="cpu"),
    ],
)
def test_the_example_goes_from_an_unplanned_crash_to_a_checked_fix(
    tmp_path, setup, environment, error
):
    skip_without_its_device([setup])
    shutil.copytree(SAMPLE, tmp_path / "captures" / SAMPLE.name)
    (tmp_path / "examples").mkdir()
    notebook = nbformat.read(ROOT / "examples" / "post-mortem.ipynb", 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(setup))
    client = NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": str(tmp_path / "examples")}}
    )
    client.execute(env={**os.environ, **JOB_ENVIRONMENT, **environment})

    def shown(code):
        (cell,) = (
            cell for cell in notebook.cells if cell.cell_type == "code" and code in cell.source
        )
        return cell.outputs[-1].get("data") or cell.outputs[-1]

    assert error in shown("loss.backward()").evalue
    explained = shown("replay.explain()")["text/html"]
    assert all(word in explained for word in ("embedding", "replay.preflight", "%replay on"))
    found = shown("found =")["text/plain"]
    assert (
        "dataset row 13" in found and "41" in found and re.search(r"Cell In\[\d\], line 8", found)
    )
    assert "Embedding(58, ...)" in found and "return self.head(self.embed(ids).mean(1))" in found
    assert shown("words=51")["text/plain"] == "'will-assert'" and shown("words=58")[
        "text/plain"
    ].startswith("CLEAN")
    assert (
        "REPRODUCED" in shown("crash.diagnose(")["text/html"]
        and "PASSES" in shown("crash.check(")["text/plain"]
    )
