"""What a loop does between its loader and its checks. Each job runs on `cuda`."""

import shutil

import pytest

from tests.preflight.preflighting import open_questions, preflight, rows
from tests.support import DEVICE_ENVIRONMENT, DEVICE_RUNNER, JOBS, diagnose, picked, script

pytestmark = pytest.mark.gpu


def report_of(loop, folder):
    shutil.copy(JOBS / "many_loops.py", folder)
    return preflight(
        ["python", *DEVICE_RUNNER, "many_loops.py", loop], folder, env=DEVICE_ENVIRONMENT
    )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def test_a_fault_in_the_first_step_is_reported_and_not_suffered(tmp_path):
    report = report_of("shifted", tmp_path)
    first = report["first"]
    assert picked(first["fault"], "step module value bound") == (0, "places", 16, 16)
    assert [sample["dataset_index"] for sample in first["samples"]] == [1] and rows(report) == [
        1,
        71,
        100,
    ]
    assert (
        "device-side assert triggered" not in report["output"]
        and "Traceback" not in report["output"]
    )
    assert (
        diagnose(tmp_path, "preflight_dir")["cause"]["id"]
        == first["cause"]["id"]
        == "sequence-too-long"
    )


@pytest.mark.parametrize(
    ("loop", "offenders"),
    [
        ("truncated", [110]),
        ("skipped", []),
        ("measured", [77]),
        slow("rewritten", [121]),
        slow("wrapped", [77]),
        slow("sized", []),
        slow("by_grad", []),
        slow("sampled", []),
        slow("restarted", [99]),
    ],
)
def test_offenders(loop, offenders, tmp_path):
    report = report_of(loop, tmp_path)
    (count,) = report["loaders"]
    assert count["complete"] and count["ran"] <= 3
    assert (rows(report), open_questions(report)) == (offenders, [])
    assert report["verdict"] == ("will-assert" if offenders else "clean")


@pytest.mark.slow
def test_a_job_that_only_evaluates_runs_for_real_up_to_its_fault(tmp_path):
    report = report_of("evaluated", tmp_path)
    assert rows(report) == [99, 110] and picked(report["loaders"][0], "phase ran complete") == (
        "eval",
        25,
        True,
    )


@pytest.mark.parametrize(
    ("loop", "says"),
    [
        slow("from_text", "own Python code"),
        slow("counted", "changes from step"),
        slow("skipped_in_python", "unlike"),
    ],
)
def test_what_python_computes_stays_open(loop, says, tmp_path):
    report = report_of(loop, tmp_path)
    assert report["verdict"] == "inconclusive" and says in open_questions(report)[0]


FLEX = """
    import sys, torch
    from torch.nn.attention.flex_attention import flex_attention

    def backend(graph, inputs):
        print("compiled", [node.name for node in graph.graph.nodes])
        return graph

    attend = torch.compile(flex_attention, backend=backend)

    class Net(torch.nn.Embedding):
        def forward(self, ids):
            x = super().forward(ids)[:, None]
            return attend(x, x, x, score_mod=lambda score, b, h, q, k: score + (q - k)).sum()

    model = Net(50, 16).cuda()
    for ids in torch.utils.data.DataLoader(torch.randint(50, (40, 8)), 4):
        model(ids.cuda()).backward()
"""


@pytest.mark.slow
def test_flex_attention_is_still_compiled(tmp_path):
    report = preflight(
        ["python", *DEVICE_RUNNER, script(tmp_path, FLEX)], tmp_path, env=DEVICE_ENVIRONMENT
    )
    assert report["verdict"] == "clean", (report["summary"], report["output"])
    assert "flex_attention" in report["output"].partition("compiled")[2]


@pytest.mark.slow
def test_a_step_that_takes_two_loaders(tmp_path):
    report = report_of("zipped", tmp_path)
    assert (report["verdict"], rows(report), open_questions(report)) == (
        "will-assert",
        [50, 90],
        [],
    )
