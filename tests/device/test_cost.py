"""What capture adds to a steady step and token, in counts, which unlike times do not depend on the
machine.
"""

import json

import pytest

from tests.support import DEVICE_ENVIRONMENT, DEVICE_RUNNER, ROOT, run, simulated_only

pytestmark = [pytest.mark.gpu, simulated_only, pytest.mark.xdist_group("cost")]
LAYERS = (2, 12)  # a model of over 128 modules is compared with its description in another way
MOST_PYTHON_CALLS = {"step": 250, "token": 100}
MOST_SYNCS = {"default": 2, "no-sync": 0}


@pytest.fixture(scope="module")
def added(tmp_path_factory):
    command = ["python", *DEVICE_RUNNER, ROOT / "benchmarks" / "counts.py", *map(str, LAYERS)]
    done = run(command, tmp_path_factory.mktemp("cost"), DEVICE_ENVIRONMENT)
    assert done.returncode == 0 and "replay:" not in done.stderr, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("mode", MOST_SYNCS)
@pytest.mark.parametrize("unit", MOST_PYTHON_CALLS)
def test_the_counts_are_low_and_the_same_at_any_depth(added, mode, unit):
    shallow, deep = (added[f"{mode} {unit} {layers}"] for layers in LAYERS)
    assert shallow == deep
    assert 0 < deep["python_calls"] <= MOST_PYTHON_CALLS[unit]
    assert deep["launches"] <= 6
    assert deep["syncs"] <= MOST_SYNCS[mode]
