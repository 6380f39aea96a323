"""Pieces to build logs from."""

import textwrap

from replay.logs import explain_bytes

ERROR = "RuntimeError: CUDA error: device-side assert triggered"
LOST_PEER = (
    "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by "
    "peer [127.0.0.1]:1"
)
SITE = "/env/lib/python3.11/site-packages"


def assert_line(
    where="Indexing.cu:1553: indexSelectLargeIndex",
    condition="srcIndex < srcSelectDimSize",
    block=3,
):
    at = f"block: [{block},0,0], thread: [7,0,0]"
    return f"/pytorch/aten/src/ATen/native/cuda/{where}: {at} Assertion `{condition}` failed.\n"


ASSERT = assert_line()
INDEX_ASSERT = assert_line(
    "IndexKernel.cu:113: operator()", "-sizes[i] <= index && index < sizes[i]"
)


def stack(*frames, error=ERROR, prefix=""):
    """Each frame is a file, a function and its source. Frame n is at line 9 + n."""
    lines = ["Traceback (most recent call last):"]
    for line, (file, function, code) in enumerate(frames, 9):
        lines += [
            f'  File "{file}", line {line}, in {function}',
            *textwrap.indent(code, "    ").split("\n"),
        ]
    return "".join(f"{prefix}{line}\n" for line in [*lines, error])


def traceback(code="total += loss.item()", error=ERROR, prefix="", file="train.py"):
    return stack((file, "<module>", code), error=error, prefix=prefix)


def torchrun_summary(*exits):
    entries = [
        f"[0]:\n  rank      : {rank} (local_rank: {rank % 8})\n  exitcode  : {code} (pid: 1)\n"
        for rank, code in exits
    ]
    error = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "
    rule = "=" * 60 + "\n"
    summary = (
        f"{rule}train.py FAILED\nFailures:\n{''.join(entries[1:])}Root Cause (first "
        "observed failure):\n"
    )
    return (
        traceback("raise ChildFailedError(", error, file="/env/bin/torchrun")
        + summary
        + entries[0]
        + rule
    )


def explain(text):
    return explain_bytes(text.encode())
