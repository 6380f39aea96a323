"""Run `replay preflight` as a user would."""

import json

from tests.support import run

STATUS = {"clean": 0, "will-assert": 1, "inconclusive": 3}


def preflight(command, cwd, *flags, env=None):
    done = run(["replay", "preflight", "--json", *flags, "--", *command], cwd, env)
    assert done.stdout.startswith("{") and "replay's own code failed" not in done.stdout, (
        done.stderr
    )
    report = json.loads(done.stdout)
    assert done.returncode == STATUS[report["verdict"]]
    return report | {"output": done.stderr}


def rows(report, loader=""):
    return sorted(
        sample["dataset_index"] for sample in report["samples"] if sample["loader"].endswith(loader)
    )


def open_questions(report):
    return [note["what"] for note in report["not_checked"] if note["blocks_clean"]]
