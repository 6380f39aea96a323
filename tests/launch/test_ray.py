import tempfile

import pytest

from tests.support import JOBS, SIMGPU, picked, rows, run


@pytest.mark.slow
@pytest.mark.wheel
def test_the_recipe_for_ray_train(tmp_path, investigate):
    pytest.importorskip("ray")
    with (
        tempfile.TemporaryDirectory() as short
    ):  # Ray's sockets lie there, and their paths have a limit
        done = run(["python", JOBS / "ray_train.py", SIMGPU], tmp_path, {"RAY_TMPDIR": short})
    assert "device-side assert" in done.stderr and "capture stopped" not in done.stderr, done.stderr
    report = investigate().report()
    assert picked(report, "verdict ended world_size attempts") == ("reproduced", "assert", 2, 1)
    assert (picked(report["fault"], "rank step value"), rows(report)) == ((1, 2, 51), [21])
    assert [rank["role"] for rank in report["ranks"]] == ["bystander", "faulty"]
