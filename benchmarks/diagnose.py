"""How long `replay diagnose` takes on a model with Llama-2-70B's shapes. Each ratio is a median
over alternating pairs.

python -m benchmarks.diagnose [imports] [shapes] [ranks]
"""

from __future__ import annotations

import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from replay.analysis.survey.surveyor import Surveyor
from replay.shadow.client import DEFAULT_TIMEOUT, ReplayClient
from replay.store.capture import open_capture

from . import padded_job

IMPORT = [sys.executable, "-c", "import torch; from transformers import LlamaForCausalLM"]
LAYERS, RANKS, BATCHES = 80, 512, 8
LENGTHS = range(1537, 2049)
WARM_UP, SHAPES = 3, 100


class Run(NamedTuple):
    seconds: float
    megabytes: float  # the peak of all its processes together
    output: str
    first_word: float | None  # when it first wrote to stderr


def measure(command: list[str]) -> Run:
    started, peak, first_word = time.monotonic(), 0, None
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile() as errors:
        process = psutil.Popen(command, stdout=output, stderr=errors)
        while True:
            if first_word is None and errors.tell():
                first_word = time.monotonic() - started
            with contextlib.suppress(psutil.TimeoutExpired, psutil.NoSuchProcess):
                peak = max(
                    peak,
                    sum(p.memory_info().rss for p in (process, *process.children(recursive=True))),
                )
                process.wait(0.05)
                break
        output.seek(0)
        return Run(time.monotonic() - started, peak / 1e6, output.read(), first_word)


def diagnose(folder: Path) -> Run:
    run = measure(["replay", "diagnose", "--json", str(folder)])
    report = json.loads(run.output)
    statuses = [batch["status"] for batch in report["batches"]]
    is_whole = not report["not_checked"] and statuses.count("clean") == len(statuses) - 1
    if report["fault"]["input"] != f"labels{list(padded_job.BAD_CELL)}" or not is_whole:
        sys.exit(f"The diagnosis is wrong or partial: {report['summary']} {report['not_checked']}")
    return run


def report_ratio(name: str, pairs: list[tuple[float, float]], baseline: str, target: float) -> None:
    ratios = sorted(ours / theirs for ours, theirs in pairs)
    ratio, spread = statistics.median(ratios), statistics.quantiles(ratios, method="inclusive")
    ours, theirs = map(statistics.median, zip(*pairs))
    print(
        f"{name}: {ours:.3g} s, {ratio:.2f}x {baseline} ({theirs:.3g} s); quartiles "
        f"{spread[0]:.2f} to {spread[2]:.2f} over {len(pairs)} pairs; target {target}x: "
        f"{'met' if ratio <= target else 'MISSED'}",
        flush=True,
    )


def report_memory(runs: list[Run], target: int) -> None:
    peak = max(run.megabytes for run in runs)
    print(
        f"  peak memory {peak:.0f} MB; target {target} MB: {'met' if peak < target else 'MISSED'}",
        flush=True,
    )


class Bench:
    def __init__(self, work: Path) -> None:
        self._work = work
        self._template = functools.cache(self._record)

    def _record(self, layers: int, use_cache: bool) -> Path:
        return padded_job.record_template(
            self._work / f"template-{layers}-{use_cache}", layers, use_cache
        )

    def imports(self) -> None:
        folder = padded_job.multiply(
            self._template(LAYERS, False), self._work / "single", [[LENGTHS[-1]]]
        )
        pairs = [(diagnose(folder), measure(IMPORT)) for _ in range(5)]
        report_ratio(
            "One 70B diagnosis", [(a.seconds, b.seconds) for a, b in pairs], "the imports", 1.25
        )
        report_memory([ours for ours, _ in pairs], 1000)

    def shapes(self) -> None:
        for use_cache in (False, True):
            with contextlib.ExitStack() as stack:
                deep, shallow = (self._timer(layers, use_cache, stack) for layers in (LAYERS, 2))
                pairs = [(deep(number), shallow(number)) for number in range(WARM_UP + SHAPES)][
                    WARM_UP:
                ]
            name = f"An added shape, {LAYERS} layers" + (
                " that fill a key-value cache" if use_cache else ""
            )
            report_ratio(name, pairs, "2 layers", 1.5)

    def _timer(
        self, layers: int, use_cache: bool, stack: contextlib.ExitStack
    ) -> Callable[[int], float]:
        """Each model has its own replay process, so that neither finds shapes that the other worked
        out.
        """
        target, lengths = self._work / f"shapes-{layers}-{use_cache}", LENGTHS[: WARM_UP + SHAPES]
        capture = open_capture(
            [
                padded_job.multiply(
                    self._template(layers, use_cache), target, [lengths], faulty=False
                )
            ]
        )
        surveyor = Surveyor(
            capture, stack.enter_context(contextlib.closing(ReplayClient())), DEFAULT_TIMEOUT
        )
        batches = capture.batches

        def seconds(number: int) -> float:
            started = time.perf_counter()
            outcome = surveyor.replay(batches[number], batches[number].calls[0])
            if not outcome.passed or outcome.undecided:
                sys.exit(f"A healthy batch was not cleared: {outcome}")
            return time.perf_counter() - started

        return seconds

    def ranks(self) -> None:
        lengths = np.random.default_rng(0).choice(LENGTHS, (RANKS, BATCHES))
        many = padded_job.multiply(
            self._template(LAYERS, False), self._work / "many", list(lengths)
        )
        one = padded_job.multiply(
            self._template(LAYERS, False), self._work / "one", list(lengths[-1:])
        )
        pairs = [(diagnose(many), diagnose(one)) for _ in range(3)]
        name = (
            f"{RANKS} ranks x {BATCHES} batches of {len(np.unique(lengths))} lengths, all decided"
        )
        report_ratio(name, [(a.seconds, b.seconds) for a, b in pairs], "one rank", 5)
        report_memory([ours for ours, _ in pairs], 1500)
        announced = statistics.median(ours.first_word or ours.seconds for ours, _ in pairs)
        print(f"  the fault, on the last rank, is printed after {announced:.3g} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch))
        parts = {"imports": bench.imports, "shapes": bench.shapes, "ranks": bench.ranks}
        if unknown := set(sys.argv[1:]) - parts.keys():
            sys.exit(f"There is no part called {min(unknown)}. Choose among {', '.join(parts)}.")
        for name in sys.argv[1:] or parts:
            parts[name]()
    loaded = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "replay", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    print(
        f"replay --help: {measure(['replay', '--help']).seconds:.2f} s, imports torch: "
        f"{'| torch' in loaded.stderr}"
    )


if __name__ == "__main__":
    main()
