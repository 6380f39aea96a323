import bz2
import gzip
import html
import io
import json
import lzma
import shlex
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from replay.cli.explain import explain as explain_command
from replay.errors import ReplayError
from replay.logs import cleaning, explain_bytes, explain_stream, exports, source
from tests.logs.pieces import (
    ASSERT,
    ERROR,
    INDEX_ASSERT,
    LOST_PEER,
    assert_line,
    explain,
    torchrun_summary,
    traceback,
)

SAMPLES = sorted((Path(__file__).parent / "samples").glob("*.log"))


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines()).encode()


def as_notebook(text):
    output = {"name": "stderr", "output_type": "stream", "text": text.splitlines(keepends=True)}
    decoy = {
        "cell_type": "markdown",
        "source": [assert_line("Loss.cu:1: operator()", "target_val >= zero")],
    }
    return json.dumps(
        {"cells": [decoy, {"outputs": [output], "source": [ERROR]}], "nbformat": 4}, indent=1
    ).encode()


WRAPPERS = {
    "as is": str.encode,
    "crlf": each_line(lambda line: line + "\r"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    **{
        name: lambda text, name=name: text.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")
    },
    "utf-16 appended": lambda text: b"started\n" * 200 + text.encode("utf-16-le"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
    "colours": each_line(lambda line: f"\x1b[1;31m{line}\x1b[0m"),
    "colours without escapes": lambda text: each_line(lambda line: f"[31m{line}[0m")(
        text.replace("\x1b", "")
    ),
    "progress bars": each_line(lambda line: f" 41%|████      | 41/100 [00:07<00:10]\r{line}"),
    "ray": each_line(lambda line: f"\x1b[36m(RayTrainWorker pid=77, ip=10.0.0.2)\x1b[0m {line}"),
    "kubectl": each_line(
        lambda line: f"[pod/job-worker-0/pytorch] 2025-04-02T17:41:09.552810347Z {line}"
    ),
    "containerd": each_line(lambda line: f"2025-04-02T17:41:09.5Z stderr F {line}"),
    "compose": each_line(lambda line: f"trainer-1  | {line}"),
    "pdsh": each_line(lambda line: f"node07: {line}"),
    "unknown prefix": each_line(
        lambda line: f"Apr 02 box job[12] {line}" if not line[:1].isdigit() else line
    ),
    "docker json": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "html": lambda text: html.escape(text, quote=False).encode(),
    "markdown": lambda text: text.replace("`", "").encode(),
    "double spaced": each_line(lambda line: line + "\n"),
    "unindented": each_line(str.strip),
    "flattened": lambda text: " ".join(text.split()).encode(),
    "notebook": as_notebook,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_samples_give_their_answers_in_every_wrapper(wrapper):
    for sample in SAMPLES:
        want = json.loads(sample.with_suffix(".json").read_text())
        got = explain_bytes(WRAPPERS[wrapper](sample.read_text(encoding="utf-8")))
        assert (got.is_device_assert, got.ranks) == (want["is_device_assert"], want["ranks"]), (
            sample.name
        )
        assert got.traceback_misleading == want["traceback_misleading"], sample.name
        assert next(iter(got.ops), None) in (want["op"] or [None]), sample.name


@pytest.mark.parametrize("size", [1, 7, 100])
def test_the_size_of_reads_does_not_matter(size, monkeypatch):
    log = "é" * 5000 + "\n" + ASSERT + traceback(prefix="\x1b[31m[rank2]: ")
    forms = [log.replace("\n", "\r\n").encode("utf-16"), as_notebook(log)]
    monkeypatch.setattr(source, "CHUNK_BYTES", size)
    assert [explain_bytes(form) for form in forms] == [explain(log)] * 2


@pytest.mark.parametrize("width", [60, 80, 120])
def test_assert_lines_wrapped_by_a_console(width):
    wrapped = "".join(ASSERT[at : at + width] + "\n" for at in range(0, len(ASSERT), width))
    result = explain(wrapped * 2 + traceback())
    assert (result.kernel, result.assert_lines, result.position.values) == (
        "indexSelectLargeIndex",
        2,
        [391],
    )


@pytest.mark.parametrize(
    ("where", "condition", "op"),
    [
        ("Indexing.cu:1: indexSelectSmallIndex", "srcIndex < srcSelectDimSize", "embedding"),
        ("Indexing.cu:1", "srcIndex < srcSelectDimSize", "embedding"),
        ("Indexing.cu:1: indexFuncLargeIndex", "dstIndex < dstAddDimSize", "index_add"),
        ("Embedding.cu:204: renorm_kernel", "index >= 0 && index < num_weights", "embedding"),
        (
            "EmbeddingBag.cu:1: EmbeddingBag_updateOutputKernel_max",
            "input[emb] < numRows",
            "embedding_bag",
        ),
        (
            "IndexKernel.cu:1: lambda [](int)->auto::operator()(int)->auto",
            "index >= -sizes[i] && index < 4",
            "index",
        ),
        (
            "IndexKernel.cu:1: operator()",
            'idx < self_dim_size && "index out of bounds"',
            "index_copy",
        ),
        (
            "IndexKernel.cu:1: operator()",
            "idx >= -self_dim_size && idx < self_dim_size",
            "index_fill",
        ),
        (
            "IndexKernel.cu:1: operator()",
            'idx < numel && "cuda_take_put_kernel() index out of bounds"',
            "take",
        ),
        ("ScatterGatherKernel.cu:1: operator()", "idx_dim >= 0 && idx_dim < index_size", "gather"),
        (
            "THCTensorScatterGather.cu:1: void THCudaTensor_scatterFillKernel(int)",
            "indexValue >= 0",
            "scatter",
        ),
        (
            "THCTensorScatterGather.cu:1: void THCudaTensor_gatherKernel(T<a, b>)",
            "indexValue >= 0",
            "gather",
        ),
        (
            "ClassNLLCriterion.cu:1: void cunn_ClassNLLCriterion_updateOutput_kernel(D *)",
            "t >= 0",
            "nll_loss",
        ),
        (
            "THCTensorRandom.cuh:1: void sampleMultinomialOnce(long *)",
            "ge(val, zero)",
            "multinomial",
        ),
        (
            "TensorCompare.cu:1: _assert_async_cuda_kernel",
            "probability tensor contains either `inf`",
            "multinomial",
        ),
        ("TensorCompare.cu:1: _assert_async_cuda_kernel", "my own check", "_assert_async"),
        (
            "MultiMarginLoss.cu:1: MultiMarginLoss_forward_kernel",
            "target_k >= 0",
            "multi_margin_loss",
        ),
        ("DistributionTemplates.h:1: operator()", "0 <= p4 && p4 <= 1", "bernoulli"),
        ("Distributions.cu:1: operator()", "lambda >= 0", "poisson"),
        ("MaxUnpooling.cu:1: max_unpooling2d_forward_kernel", "maxind >= 0", "max_unpool2d"),
        ("c7.py:1: unknown", "one_hot: Class values must be smaller than num_classes.", "one_hot"),
        ("my_extension.cu:1: fused_kernel", "n > 0", None),
    ],
)
def test_kernels_name_their_likeliest_op(where, condition, op):
    result = explain(assert_line(where, condition))
    assert (result.is_device_assert, next(iter(result.ops), None), result.condition) == (
        True,
        op,
        condition,
    )


def test_printf_and_rocm_forms():
    printf = (
        "[CUDA_KERNEL_ASSERT] /a/Repeat.cu:19: compute_cuda_kernel: block: [0,0,0], thread: "
        "[2,0,0]: "
    )
    assert explain(printf + "Assertion failed: `repeat >= 0`: bad").ops == ["repeat_interleave"]
    assert explain(
        "/a/Loss.hip:2: k: Device-side assertion `t >= 0 && t < n_classes' failed."
    ).ops == ["nll_loss"]


def test_the_first_kernel_decides_and_gives_the_positions():
    gathers = [
        assert_line("Utils.cu:16: vectorized_gather_kernel", "ind >=0", block)
        for block in (9, 4, 9)
    ]
    result = explain("Epoch 3:  12%|#  | 3/25" + "".join(gathers) + INDEX_ASSERT)
    assert (result.kernel, result.other_kernels) == ("vectorized_gather_kernel", ["IndexKernel.cu"])
    assert (result.position.values, result.position.exact, result.assert_lines) == ([4, 9], True, 4)


@pytest.mark.parametrize(
    ("before", "code", "misleading"),
    [
        (ASSERT, "return torch.embedding(weight, input)", False),
        (ASSERT, "return torch._C._nn.cross_entropy_loss(", True),
        (
            ASSERT,
            "y = F.embedding(ids, table).sum().item()\n    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^",
            False,
        ),
        (
            ASSERT,
            "y = F.embedding(ids, table) + bias.to(x)\n                              ^^^^^^^^^^",
            True,
        ),
        (ASSERT, "out = model(ids)", None),
        (INDEX_ASSERT, "picked = table[ids]", False),
        (INDEX_ASSERT, "picked = table[ids].cpu()\n         ~~~~~^^^^^", False),
        (INDEX_ASSERT, "picked = table[\n         ~~~~~^\n    ids]\n    ^^^^", False),
        (INDEX_ASSERT, "first = out['logits'][:, 0] * 2", True),
        (INDEX_ASSERT, "score = scores[i].item()", True),
        (
            assert_line("Loss.cu:1: nll_loss_backward_kernel", "t < n_classes"),
            "loss.backward()",
            False,
        ),
        (
            assert_line("c.py:1: unknown", "0 <= tmp4 < 9"),
            "triton_poi_fused_add_gather_0.run(buf0)",
            False,
        ),
        ("", "return torch.embedding(weight, input)", None),
        ("+ export CUDA_LAUNCH_BLOCKING=1\n", "return torch.embedding(weight, input)", False),
    ],
)
def test_whether_the_traceback_misleads(before, code, misleading):
    assert explain(before + traceback(code)).traceback_misleading is misleading


def test_an_honest_traceback_puts_its_op_first():
    assert explain(INDEX_ASSERT + traceback("cache[ids] = values")).ops == ["index_put", "index"]


def test_errors_during_clean_up_and_forwarding_frames_do_not_take_the_blame():
    code = 'torch.embedding(w, ids)\nFile "hook.py", line 2, in call\nreturn func(*args, **kwargs)'
    assert (
        explain(ASSERT + traceback(code) + traceback("model.cpu()")).traceback_misleading is False
    )


RICH = f"""\
╭──────────── Traceback (most recent call last) ────────────╮
│ /env/lib/python3.10/site-packages/torch/nn/functional.py:2210 in embedding │
│                                                           │
│   2209 │   │   _no_grad_embedding_renorm_(weight)         │
│ ❱ 2210 │   return torch.embedding(weight, input)          │
│   2211                                                    │
╰───────────────────────────────────────────────────────────╯
{ERROR}
"""
OLD_IPYTHON = f"""\
RuntimeError                              Traceback (most recent call last)
<ipython-input-7-1f2e> in <module>()
----> 1 model(ids)

/usr/lib/python3.7/dist-packages/torch/nn/functional.py in embedding(input, weight)
   2209     # CUDA out of memory is handled elsewhere
-> 2210     return torch.embedding(weight, input)
   2211

{ERROR}
"""


@pytest.mark.parametrize("drawn", [RICH, OLD_IPYTHON])
@pytest.mark.parametrize("wrapper", ["as is", "flattened", "ray"])
def test_rich_and_ipython_tracebacks(drawn, wrapper):
    result = explain_bytes(WRAPPERS[wrapper](ASSERT + drawn))
    raised = result.blamed.inside or result.blamed
    assert (raised.line, raised.source) == (2210, "return torch.embedding(weight, input)")
    assert result.traceback_misleading is False


def test_a_notebooks_error_output():
    error = {
        "ename": "RuntimeError",
        "output_type": "error",
        "traceback": OLD_IPYTHON.split("\n\n"),
    }
    result = explain(
        json.dumps({"nbformat": 4, "cells": [{"source": [INDEX_ASSERT], "outputs": [error]}]})
    )
    assert (result.is_device_assert, result.in_notebook, result.ops, result.blamed.line) == (
        True,
        True,
        [],
        1,
    )


RAY = "(RayTrainWorker pid=77) "


@pytest.mark.parametrize(
    ("log", "ranks"),
    [
        (traceback(error=LOST_PEER, prefix="[rank0]: ") + traceback(prefix="[rank1]: "), [1]),
        (
            traceback(prefix="[rank1]: ")
            + "[rank0]:[E] [Rank 0] Watchdog caught collective operation timeout",
            [1],
        ),
        (traceback(prefix="0: [rank5]: ") + "0: " + ASSERT, [5]),
        (traceback(prefix="[default2]:[rank10]: ") + "[default2]:" + ASSERT, [10]),
        (traceback(prefix="[default2]:"), [2]),
        (traceback(prefix="[1,3]<stderr>:"), [3]),
        (traceback(prefix=" 7: ") + traceback(prefix="12: "), [7, 12]),
        ("- (ip=10.0.0.2, pid=77) world_rank=4, local_rank=0\n" + traceback(prefix=RAY), [4]),
        (traceback(prefix=RAY), None),
        ("[rank0]: step 12 " + ASSERT, None),
        ("Epoch 3: " + ERROR, None),
        (
            "what():  [PG ID 4 PG GUID 9 Rank 1] watchdog: CUDA error: "
            "device-side assert triggered",
            None,
        ),
        ("-- Process 1 terminated with the following error:\n" + traceback(), [1]),
        (
            ASSERT
            + "-- Process 0 terminated with the following error:\n"
            + traceback(error=LOST_PEER),
            None,
        ),
        (ASSERT + "ProcessExitedException: process 1 terminated with signal SIGABRT", [1]),
        (traceback() + torchrun_summary((9, 1), (8, -15)), [9]),
        (traceback() * 2 + torchrun_summary((1, 1), (3, 1)), [1, 3]),
        (traceback() + traceback(error=LOST_PEER) + torchrun_summary((0, 1), (1, 1)), None),
        (
            ASSERT
            + traceback(error=LOST_PEER, prefix="[rank0]: ")
            + torchrun_summary((0, 1), (1, -9)),
            [1],
        ),
        (textwrap.indent(traceback() + torchrun_summary((9, 1)), "1: "), [9]),
    ],
)
def test_ranks_are_those_that_asserted(log, ranks):
    result = explain(log)
    assert (result.failure, result.ranks) == ("assert", ranks)


TIMEOUT = (
    "[rank0]:[E1 ProcessGroupNCCL.cpp:6] [Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL\n"
)


@pytest.mark.parametrize(
    ("log", "failure"),
    [
        (traceback(error="RuntimeError: cuda runtime error (59) : at THCStorage.cu:36"), "assert"),
        (traceback(error="RuntimeError: CUDA error: out of memory"), "out-of-memory"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=1.0", "out-of-memory"),
        (
            "slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT 2024-01-01T00:00:00 DUE TO "
            "TIME LIMIT ***",
            "time-limit",
        ),
        (TIMEOUT + traceback(error="ValueError: late"), "timeout"),
        (traceback(error="ValueError: early") + TIMEOUT, "exception"),
        (
            traceback(error="RuntimeError: CUDA error: an illegal memory access was encountered"),
            "illegal-access",
        ),
        ("NVRM: Xid (PCI:0000:9d:00): 79, pid=1", "hardware"),
        ("NVRM: Xid (PCI:0000:9d:00): 63, pid=1", None),
        (traceback('if "CUDA out of memory" in text:', "KeyError: 'text'"), "exception"),
        (traceback(error="my.errors.BadShard: number 4"), "exception"),
        (traceback(error="IndexError: index out of range in self"), "exception"),
        (traceback(error="KeyboardInterrupt"), None),
        ("Exception ignored in: <function f>\n" + traceback(error="OSError: closed"), None),
        ("CUDA out of memory, skipping this batch", None),
        ("python: a.cpp:12: int main(): Assertion `t < n_classes' failed.", None),
        ("Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.", None),
        (torchrun_summary((1, -9)), None),
        (
            traceback(
                error="torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated"
            ),
            None,
        ),
        ("", None),
    ],
)
def test_kinds_of_failure(log, failure):
    result = explain(log)
    assert (result.failure, result.is_device_assert) == (failure, failure == "assert")
    assert result.failure_line is None if failure is None else result.failure_line in log


def test_a_library_error_alone_is_only_a_suspicion():
    result = explain(traceback(error="RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"))
    assert (result.is_device_assert, result.may_hide_assert) == (False, True)


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (
            "$ CUDA_LAUNCH_BLOCKING=1 python a.py --n 'b c' 2>&1 | tee x\n" + ASSERT,
            ["python", "a.py", "--n", "b c"],
        ),
        (
            "+ torchrun a.py $(id) `id` x;id\n" + ASSERT,
            ["torchrun", "a.py", "$(id)", "`id`", "x;id"],
        ),
        (traceback(file="/my runs/$(id); a.py"), ["python", "/my runs/$(id); a.py"]),
        (traceback(file="a\x07.py"), ["YOUR_COMMAND"]),
    ],
)
def test_the_suggested_command_is_quoted(log, words):
    assert explain(log).capture_command == shlex.join(["replay", "capture", "--", *words])


def test_a_crash_is_found_wherever_a_long_line_is_cut(monkeypatch):
    monkeypatch.setattr(cleaning, "LONGEST_LINE", 8192)
    crash = (ASSERT + traceback(prefix="[rank3]: ")).replace("\n", " ")
    monkeypatch.setattr(source, "CHUNK_BYTES", 10_000)
    for before in range(9_600, 10_030, 13):
        result = explain("x" * before + " " + crash + "y" * 20_000)
        assert (result.ops[:1], result.ranks, result.traceback_misleading) == (
            ["embedding"],
            [3],
            True,
        ), before


@pytest.mark.parametrize("start", [b"", b'{"cells": [{"outputs": [{"text": ["'])
def test_memory_does_not_grow_with_a_line(start, monkeypatch):
    monkeypatch.setattr(exports, "LONGEST_DOCUMENT", 1_000_000)
    stream = io.BytesIO(gzip.compress(start + b"loss 1.25 " * 1_200_000 + ASSERT.encode(), 1))
    tracemalloc.start()
    try:
        result = explain_stream(stream)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.is_device_assert
    assert peak < 6_000_000


def test_a_cut_archive_is_read_as_far_as_it_goes():
    result = explain_bytes(gzip.compress((ASSERT + traceback()).encode())[:-12])
    assert result.is_device_assert
    assert "cut short" in result.notes[0]


FRAGMENTS = [
    *ASSERT.split(" "),
    *traceback().split(" "),
    *RICH.split(" "),
    "[rank1]:",
    "\x1b]0;",
    "\x9b",
    '{"cells":',
]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*FRAGMENTS, ASSERT, ERROR, "\n"]) | st.text(max_size=3), max_size=40)
)
def test_any_text_gives_a_printable_result(parts):
    result = CliRunner().invoke(
        explain_command, ["-"], input=("plain text " * 600 + " ".join(parts)).encode()
    )
    assert result.exit_code == 0
    assert not any(ord(c) < 32 or 127 <= ord(c) < 160 for c in result.output.replace("\n", ""))


def test_the_view_shows_log_text_literally_and_honours_no_color():
    log = ASSERT + traceback("x = y[bold].item()  # [/red] :smile: \x1b]0;title\x07\x08")
    output = (
        CliRunner()
        .invoke(explain_command, ["-"], input=log, env={"NO_COLOR": "1", "FORCE_COLOR": "1"})
        .output
    )
    assert r"x = y[bold].item()  # [/red] :smile: \x08" in output
    assert "31m" not in output
    assert "36m" not in output


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"PK\x03\x04", "binary data"),
        (b"\x1f\x8bnot gzip", "unpacked"),
    ],
)
def test_unreadable_input_names_the_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "job.log").write_bytes(content)
    with pytest.raises(ReplayError, match=message):
        CliRunner().invoke(explain_command, [str(tmp_path / "job.log")], catch_exceptions=False)


def test_the_command_reads_a_pipe_without_heavy_imports():
    command = [sys.executable, "-X", "importtime", "-m", "replay", "explain", "-", "--json"]
    done = subprocess.run(
        command, input=gzip.compress(ASSERT.encode()), capture_output=True, check=True
    )
    result = json.loads(done.stdout)
    assert (result["schema"], result["ops"][0], result["ranks"]) == (1, "embedding", None)
    imported = {line.split("|")[-1].strip() for line in done.stderr.decode().splitlines()}
    assert not imported & {"torch", "pandas", "numpy"}
