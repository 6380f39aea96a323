"""`make test-gpu`: run the tests marked `gpu` with whatever this Python has, and end with a
summary.

A GPU machine often has no package index. So this is also a pytest plugin, which collects only the
files that hold such tests, and skips a file that imports a library which is not there.
"""

import importlib.util
import os
import re
import sys
import time
from collections import Counter

import pytest

from tests import machine
from tests.support import HAS_GPU, why_no_simulated_device

MOST_WORKERS = 8  # each holds a few CUDA contexts on the one GPU
MOST_FAILURES_SHOWN = 25
_MISSING = re.compile(r"ModuleNotFoundError: No module named '(?!replay|tests)(\w+)'")
_STARTED = time.monotonic()


def pytest_ignore_collect(collection_path):
    if collection_path.match("test_*.py") and "mark.gpu" not in collection_path.read_text():
        return True
    return None


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report(collector):
    report = (yield).get_result()
    missing = report.failed and _MISSING.search(str(report.longrepr))
    if missing:
        report.outcome = "skipped"
        report.longrepr = (str(collector.path), 0, f"Skipped: its file needs {missing[1]}")


def _first_line(report):
    crash = getattr(report.longrepr, "reprcrash", None)
    message = crash.message if crash else str(report.longrepr)
    return message.strip().partition("\n")[0][:160]


def summary(stats):
    failures = [*stats.get("failed", ()), *stats.get("error", ())]
    skips = Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in stats.get("skipped", ())
    )
    counts = (
        f"{len(stats.get('passed', ()))} passed, {len(failures)} failed, {skips.total()} skipped"
    )
    lines = [*machine.describe(), f"tests    {counts}, in {time.monotonic() - _STARTED:.0f} s"]
    for reason, count in skips.most_common():
        lines.append(f"skipped  {count}: {reason}")
    for report in failures[:MOST_FAILURES_SHOWN]:
        lines.append(f"FAILED   {report.nodeid.removeprefix('tests/')}")
        lines.append(f"         {_first_line(report)}")
    if len(failures) > MOST_FAILURES_SHOWN:
        lines.append(f"FAILED   and {len(failures) - MOST_FAILURES_SHOWN} more")
    return lines


def pytest_unconfigure(config):
    """This comes after pytest's own last line, and after Ctrl-C too."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal and not hasattr(config, "workerinput"):
        print(
            "\n--- make test-gpu: paste this into a bug report ---",
            *summary(terminal.stats),
            sep="\n",
        )


def main(arguments):
    if not HAS_GPU and why_no_simulated_device():
        print(*machine.describe(), "There is no device to test on.", sep="\n")
        return 1
    os.environ["HF_HUB_OFFLINE"] = "1"
    options = ["-p", "tests.gpu_run", "-m", "gpu", "--tb=short", "-rN", "-q"]
    if importlib.util.find_spec("xdist"):
        cores = len(os.sched_getaffinity(0))
        options += ["-n", str(min(cores, MOST_WORKERS)), "--dist", "loadgroup"]
    else:
        print("Without pytest-xdist, the tests run one at a time.", flush=True)
    return pytest.main([*options, *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
