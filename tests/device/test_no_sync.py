"""--no-sync adds no sync, and leaves the records that blocking copies would, however far the host
runs ahead.
"""

import json
import shutil
from pathlib import Path

import pytest

from replay.store.capture import open_capture
from replay.store.event_log import STAMP_SIZE, entries_in
from replay.store.recovery import is_unsettled, settle_ended_ranks
from tests.support import (
    DEVICE_ENVIRONMENT,
    DEVICE_RUNNER,
    HAS_GPU,
    SILENT_DEATH,
    picked,
    rows,
    run,
)

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("lagging")]
simulated_only = pytest.mark.skipif(
    HAS_GPU, reason="it needs the simulated device's counters or switches"
)
JOBS = Path(__file__).with_name("lagging_jobs.py")
INCIDENTAL = (
    "seq",
    "written",
    "bad_weights",
)  # only a blocking copy can scan the weights before the op
MODES = ("blocking", "no-sync")

# The default mode's blocking copies: one for each call, op, loss and device batch, and two for a
# new model.
HEALTHY = {
    "plain": 182,
    "device_batches": 242,
    "window_with_gaps": 122,
    "side_stream": 179,
    "decoding": 402,
}
KILLED = [
    ("plain", 1),
    ("plain", 161),
    ("plain", 239),
    ("label", 121),
    ("no_loader", 121),
    ("device_batches", 121),
    ("window_with_gaps", 129),
    ("side_stream", 121),
    ("decoding", 37),
    ("wide_batches", 121),
]


def run_jobs(folder, specs, **environment):
    done = run(
        ["python", *DEVICE_RUNNER, JOBS, *specs],
        folder,
        DEVICE_ENVIRONMENT | {"SIMGPU_LAG": "1000"} | environment,
    )
    assert done.returncode == 0 and "capture stopped" not in done.stderr, done.stderr
    return done


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The folder of every job.

    An assert ends its process by SIGKILL, so no handler files what had landed.
    """
    folder = tmp_path_factory.mktemp("lagging")
    specs = [f"{name}:{mode}:good" for name in HEALTHY for mode in ("bare", *MODES)]
    specs += [f"{name}:{mode}:{row}" for name, row in KILLED for mode in MODES]
    done = run_jobs(folder, specs, **SILENT_DEATH)
    assert HAS_GPU or "Traceback" not in done.stderr, done.stderr
    return folder


def outcome(folder, spec):
    return json.loads((folder / f"{spec}.json").read_text())


def recorded(path):
    """All that the batches say, but for where and when it was written."""

    def content(record):
        facts = {key: value for key, value in record.to_json().items() if key not in INCIDENTAL}
        blobs = {
            key: blob
            for key, blob in record.blobs().items()
            if key not in ("rng.python", "rng.numpy")
        }
        return json.dumps(facts), blobs

    (rank,) = open_capture([path]).ranks
    assert not rank.problems
    return [list(map(content, [*batch.fetches, *batch.records])) for batch in rank.batches]


@simulated_only
@pytest.mark.parametrize("name", HEALTHY)
def test_the_syncs_that_each_mode_adds(jobs, name):
    bare, blocking, no_sync = (outcome(jobs, f"{name}:{mode}:good") for mode in ("bare", *MODES))
    assert (bare["syncs"], blocking["syncs"], no_sync["syncs"]) == (0, HEALTHY[name], 0)
    assert bare["result"] == blocking["result"] == no_sync["result"]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_leaves_the_same_records_and_no_landing_file(jobs, name):
    assert recorded(jobs / f"{name}:no-sync:good") == recorded(jobs / f"{name}:blocking:good")
    assert not list((jobs / f"{name}:no-sync:good").rglob("landing*"))


@pytest.mark.parametrize(("name", "row"), KILLED)
def test_a_killed_job_leaves_the_same_records(jobs, name, row):
    lagging, blocking = (
        recorded(jobs / f"{name}:no-sync:{row}"),
        recorded(jobs / f"{name}:blocking:{row}"),
    )
    assert lagging == blocking


@pytest.mark.parametrize(
    ("spec", "fault", "expected_rows"),
    [
        ("plain:no-sync:1", (0, "embedding", 50), [1]),
        ("plain:no-sync:239", (59, "embedding", 50), [239]),
        ("window_with_gaps:no-sync:129", (16, "nll_loss", -1), [129]),
        ("decoding:no-sync:37", (9, "multinomial", "inf"), [37]),
    ],
)
def test_the_diagnosis(jobs, investigate, spec, fault, expected_rows):
    report = investigate(jobs / spec).report()
    assert (report["verdict"], picked(report["fault"], "step op value")) == ("reproduced", fault)
    assert rows(report) == expected_rows


@pytest.fixture
def unsettled(jobs, folder):
    """A copy of a killed rank's folder, whose last events are in its landing files."""
    shutil.copytree(jobs / "plain:no-sync:161", folder)
    (rank,) = folder.glob("*/rank-*")
    assert is_unsettled(rank)
    return rank


def landed_calls(rank):
    """Each call's entry whose bytes landed, with its file, oldest first."""
    found = [
        (entry, path)
        for path in rank.glob("landing-*")
        for entry in entries_in(path.read_bytes(), 0)
        if type(entry.event).__name__ == "Called" and entry.has_landed(path.read_bytes())
    ]
    return sorted(found, key=lambda pair: pair[0].number)


def overwrite(path, start, data):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(data)


@simulated_only
def test_settling_in_place_gives_what_a_reader_saw(unsettled, folder):
    before = recorded(folder)
    assert is_unsettled(unsettled)  # a reader changes nothing
    settle_ended_ranks(unsettled.parent, share=False)
    assert not list(unsettled.glob("landing*")) and recorded(folder) == before


@simulated_only
def test_bytes_without_their_stamp_are_never_read(unsettled, folder, investigate):
    entry, path = landed_calls(unsettled)[-1]
    overwrite(path, entry.stamp_starts[0], bytes(STAMP_SIZE))
    capture = open_capture([folder])
    assert max(batch.step for batch in capture.batches if batch.calls) == 39
    assert investigate().report()["verdict"] == "not-reproduced"


@simulated_only
@pytest.mark.parametrize("damage", ["entry", "clerk", "segments"])
def test_damaged_landing_files_clear_nothing(unsettled, investigate, damage):
    entry, path = landed_calls(unsettled)[-1]
    if damage == "entry":
        overwrite(path, entry.host_start - 5, b"?")
    elif damage == "clerk":
        overwrite(unsettled / "landing.safetensors", 200, b"?")
    else:
        for segment in unsettled.glob("landing-*"):
            segment.unlink()
    assert investigate().report()["verdict"] == "inconclusive"


@simulated_only
def test_refused_pinning_warns_once_and_blocks(tmp_path, jobs):
    done = run_jobs(tmp_path, ["plain:no-sync:good"], SIMGPU_REGISTER="fail")
    assert done.stderr.count("\n") == 1 and "--no-sync is off" in done.stderr
    refused, blocking = (
        outcome(tmp_path, "plain:no-sync:good"),
        outcome(jobs, "plain:blocking:good"),
    )
    assert (
        refused["result"] == blocking["result"] and refused["syncs"] <= blocking["syncs"] + 1
    )  # at the end
    assert recorded(tmp_path / "plain:no-sync:good") == recorded(jobs / "plain:blocking:good")
    assert not list(tmp_path.rglob("landing*"))


def test_an_assert_that_raises_is_filed_by_the_job_itself(on_device, folder, investigate):
    body = """
        labels[17] = 3
        model = Net().cuda()
        for x, y in DataLoader(TensorDataset(ids, labels), 2):
            F.cross_entropy(model(x.cuda(non_blocking=True)), y.cuda(non_blocking=True)).backward()
        torch.cuda.synchronize()
    """
    done = on_device(body, "--no-sync", env={"SIMGPU_LAG": "1000"})
    report = investigate().report()
    assert done.returncode and not list(folder.rglob("landing*"))
    assert (report["ended"], report["fault"]["step"], rows(report)) == ("assert", 8, [17])


def test_the_guard_outranks_it(on_device):
    done = on_device("Net().cuda()(ids.cuda() + 50)", "--guard", "--no-sync")
    assert "--no-sync has no effect with --guard" in done.stderr and "GuardError" in done.stderr
