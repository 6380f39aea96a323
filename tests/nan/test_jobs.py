import re

import pytest

from tests.answers import mismatches
from tests.support import (
    CUDALIKE,
    DEVICE_ENVIRONMENT,
    DEVICE_RUNNER,
    JOBS,
    ROOT,
    capture,
    copy_case,
    free_port,
    picked,
    rows,
    run,
    two_devices,
)

on_device = pytest.mark.gpu


@pytest.mark.parametrize(
    ("runner", "engine", "environment"),
    [
        pytest.param(
            DEVICE_RUNNER,
            "ddp",
            DEVICE_ENVIRONMENT,
            marks=[on_device, two_devices],
            id="ddp-on-device",
        ),
        pytest.param([CUDALIKE], "deepspeed", {}, marks=pytest.mark.slow, id="deepspeed"),
    ],
)
def test_the_first_rank_is_named(tmp_path, investigate, runner, engine, environment):
    launcher = ["torchrun", "--nproc_per_node=2", f"--master_port={free_port()}"]
    done = capture(
        [*launcher, *runner, JOBS / "nan_on_one_rank.py", engine], tmp_path, env=environment
    )
    assert done.returncode and done.stderr.count("replay: warning") == 1, done.stderr
    report = investigate().report()
    origin = report["nan_origin"]
    assert (*picked(origin, "rank step module"), rows(origin)) == (1, 6, "1", [53])
    assert (report["fault"]["step"], report["cause"]["id"], report["samples"]) == (
        18,
        "non-finite-values",
        [],
    )
    assert "divisor" in report["cause"]["fixes"][0]


@pytest.mark.slow
def test_an_update_that_zero_skips_is_no_origin(tmp_path, investigate):
    launcher = ["torchrun", "--nproc_per_node=2", f"--master_port={free_port()}"]
    done = capture(
        [*launcher, CUDALIKE, JOBS / "nan_on_one_rank.py", "deepspeed", "zero"], tmp_path, "--keep"
    )
    assert done.returncode == 0 and "replay: warning" not in done.stderr
    assert investigate().report()["nan_origin"] is None


@on_device
@pytest.mark.slow
@pytest.mark.parametrize("name", ["tabnet-nan-guarded", "tabnet-nan-sparsemax"])
def test_an_index_that_follows_from_a_nan_on_the_device(name, tmp_path, investigate):
    case, command = copy_case(name, tmp_path, runner=next(iter(DEVICE_RUNNER), None))
    assert capture(
        command, tmp_path, *case.get("capture_args", ()), env=DEVICE_ENVIRONMENT
    ).returncode
    assert mismatches(investigate().report(), case["expect"]) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "runner", [[], pytest.param(DEVICE_RUNNER, marks=on_device)], ids=["host", "device"]
)
def test_a_seeded_sweep_names_nothing_wrong(runner, tmp_path):
    command = ["python", *runner, ROOT / "benchmarks" / "nan_sweep.py", "--trials", "40"]
    done = run(command, tmp_path, DEVICE_ENVIRONMENT if runner else {})
    assert done.returncode == 0, done.stdout + done.stderr
    placed, lasted = map(int, re.findall(r"\d+", done.stdout.splitlines()[-1]))
    assert placed >= 0.85 * lasted > 0


@pytest.mark.slow
@on_device
def test_a_gradient_that_ends_at_a_decoders_table_is_seen(tmp_path):
    options = ["--trials", "1", "--seed", "133", "--no-sync"]
    done = run(
        ["python", *DEVICE_RUNNER, ROOT / "benchmarks" / "nan_sweep.py", *options],
        tmp_path,
        DEVICE_ENVIRONMENT,
    )
    assert done.returncode == 0 and "backward" in done.stdout, done.stdout + done.stderr
