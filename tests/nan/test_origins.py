"""Each kind of birth. Under --no-sync the graph has gone by the time that a flag is read."""

import json
import types

import pytest

import replay
from replay.record.nan.tracker import NanTracker
from tests.support import DEVICE_ENVIRONMENT, DEVICE_RUNNER, JOBS, picked, rows, run

RUNS = {"host": ([], [], {}), "device": (DEVICE_RUNNER, [], DEVICE_ENVIRONMENT)}
RUNS["no-sync"] = DEVICE_RUNNER, ["--no-sync"], DEVICE_ENVIRONMENT


def run_of(name, *marks):
    return pytest.param(name, marks=[pytest.mark.xdist_group(f"nan-{name}"), *marks])


@pytest.fixture(
    scope="module",
    params=[
        run_of("host"),
        run_of("device", pytest.mark.gpu),
        run_of("no-sync", pytest.mark.gpu, pytest.mark.slow),
    ],
)
def scenes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    runner, flags, environment = RUNS[request.param]
    done = run(["python", *runner, JOBS / "nan_scenes.py", *flags], folder, environment)
    assert done.returncode == 0, done.stderr
    return folder, json.loads(done.stdout), request.param


# stage, step, module, narrowed, what it lasted in, rows
ORIGINS = {
    "forward": ("forward", 5, "block.0", False, "weights", [21]),
    "accumulated": ("forward", 4, "block.0", False, "weights", [18]),
    "beside-a-harmless-nan": ("forward", 5, "block.0", False, "weights", [21]),
    "backward": ("backward", 4, "block.0", False, "weights", [18]),
    "data": ("data", 5, None, False, "weights", [22]),
    "target": ("data", 5, None, False, "weights", [23]),
    "masked-target": ("data", 5, None, False, "weights", [23]),
    "update": ("update", 5, None, True, "weights", []),
    "last-update": ("update", 29, None, True, "weights", []),
    "loaded": ("loaded", 0, None, True, "weights", []),
    "skipped-then-not": ("forward", 5, "block.0", False, "weights", [21]),
    "statistics": ("data", 17, None, False, "statistics", [70]),
    "every-loss": ("data", 15, None, False, "losses", [61]),
}


def is_only_a_batch(origin, mode):
    return mode == "no-sync" and picked(origin, "module narrowed") == (None, True)


@pytest.mark.parametrize("name", ORIGINS)
def test_the_origin_is_named_after_one_warning(scenes, investigate, name):
    folder, results, mode = scenes
    assert (
        results[name]["said"].count("replay: ")
        == results[name]["said"].count("replay: warning")
        == 1
    )
    report = investigate(folder / name).report()
    origin = report["nan_origin"]
    stage, step, module, narrowed, lasted, samples = ORIGINS[name]
    assert picked(origin, "stage step lasted") == (stage, step, lasted)
    assert picked(origin, "module narrowed") == (module, narrowed) or is_only_a_batch(origin, mode)
    assert rows(origin) == samples or (mode == "no-sync" and rows(origin) == [])
    assert (report["verdict"], origin["rank"]) == ("not-reproduced", 0)


@pytest.mark.parametrize("name", ["reentrant", "recomputed"])
def test_under_checkpointing_it_is_exact_or_said_to_be_narrowed(scenes, investigate, name):
    origin = investigate(scenes[0] / name).report()["nan_origin"]
    is_placed = picked(origin, "module narrowed") in [("block.0", False), ("block", True)] and rows(
        origin
    ) == [21]
    assert origin["step"] == 5 and (is_placed or is_only_a_batch(origin, scenes[2]))


def test_a_nan_from_outside_the_graph_was_not_born_in_the_op_that_saved_it(scenes, investigate):
    origin = investigate(scenes[0] / "came-in").report()["nan_origin"]
    assert picked(origin, "step op module") == (5, None, None) and "exp" not in origin["summary"]
    assert scenes[2] == "no-sync" or (
        "came into the graph" in origin["summary"] and rows(origin) == [22]
    )


def test_a_nan_after_growing_losses_is_divergence(scenes, investigate):
    origin = investigate(scenes[0] / "diverged").report()["nan_origin"]
    assert "Training diverged" in origin["summary"] and "learning rate" in origin["fixes"][0]
    assert origin["samples"] == []


@pytest.mark.parametrize(
    ("losses", "since"),
    [
        ([3, 2, 50, 900], 2),
        ([3, 1e9], 1),
        ([3, 2, 2, 900], None),
        ([1e-9, 1e-8, 0.5, 2], None),
        ([65536 * 3] * 9, None),
    ],
)
def test_what_counts_as_divergence(losses, since):
    tracker = NanTracker(types.SimpleNamespace(step_of_call=lambda call: call))
    for call, loss in enumerate(losses):
        tracker.backward_ran(call, loss, None, call, None, True)
    divergence = tracker.divergence()
    assert (divergence and divergence.since) == since


@pytest.mark.parametrize("name", ["healthy", "skipped", "overflows"])
def test_what_does_not_last_leaves_no_trace(scenes, name):
    folder, results, _ = scenes
    assert results[name]["said"] == ""
    assert not (folder / name).exists()


def test_training_is_bit_identical(scenes):
    assert [name for name, result in scenes[1].items() if not result["identical"]] == []


def test_the_batch_outlives_the_ring(scenes):
    crash = replay.load(scenes[0] / "forward")
    assert list(crash.batches.step) == [5, *range(22, 30)]
    assert crash.batch(rank=0, step=5)["x"][1].tolist() == [0] * 6


def test_every_view_shows_it(scenes, investigate):
    diagnosis = replay.Diagnosis(investigate(scenes[0] / "backward").report().value)
    assert diagnosis.nan_origin.op == "sqrt"
    for view in (repr(diagnosis), diagnosis.to_html(), diagnosis._repr_html_()):
        text = " ".join(view.split())
        assert "born in the backward pass of batch 4, in block.0, at sqrt" in text
        assert "clamp_min" in text and ("dataset row 18" in text or scenes[2] == "no-sync")
