"""Recognise the ways in which a job dies, from one line of its output."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

Failure = Literal[
    "assert",
    "hardware",
    "illegal-access",
    "trap",  # ROCm stopped a kernel, as it does for an assert and for other faults
    "out-of-memory",
    "time-limit",
    "timeout",
    "peer",  # a process lost its connection to another
    "library",  # cuBLAS, cuDNN, NCCL or Triton failed as they do in a dead context
    "exception",
]


class Symptom(NamedTuple):
    """A failure that a line shows, and the column at which it does."""

    kind: Failure
    column: int


_COLLECTIVE_TIMEOUT = re.compile(
    r"collective operation timeout|before timing out|timed out waiting \d|watchdog got stuck"
    r"|monitoredBarrier in \d",
    re.IGNORECASE,
)
# Most telling first: a failure further down is often the echo of one further up.
_PATTERNS: dict[Failure, str] = {
    "assert": r"device[- ]side ?assert ?triggered|CUDA error: device-side\s*(?:assert\s*)?$"
    r"|cudaErrorAssert|CUDA_ERROR_ASSERT|cuda (?:runtime error \(|failure )(?:59|710)\b"
    r"|THCudaCheck FAIL.{0,300}error=(?:59|710)\b",
    "hardware": r"uncorrectable (?:ECC|NVLink) error|cudaError(?:ECC|Nvlink)Uncorrectable"
    r"|CUDA_ERROR_ECC|fallen off the bus|GPU is lost|double[- ]bit (?:ECC )?error"
    r"|error: .{0,80}or a hardware error",
    "illegal-access": r"illegal memory access|cudaErrorIllegalAddress|CUDA_ERROR_ILLEGAL_ADDRESS"
    r"|error: misaligned address|an illegal instruction was|Memory access fault by GPU"
    r"|HSA_STATUS_ERROR_(?:MEMORY_APERTURE_VIOLATION|MEMORY_FAULT|ILLEGAL_INSTRUCTION)",
    "trap": r"HSA_STATUS_ERROR_EXCEPTION|HSAIL operation resulted in a hardware exception",
    "out-of-memory": r"(?:CUDA|HIP|error:|failure|: cuda runtime error \(2\) :) "
    r"(?:\d )?'?out of memory|OutOfMemoryError\b|\bMemoryError\b|\[CUDA\]: out of memory"
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|oom[-_]kill|OOMKilled|out of memory: kill|task \d{1,7}: out of memory"
    r"|can't allocate memory|std::bad_alloc",
    "time-limit": r"DUE TO TIME LIMIT|TERM_RUNLIMIT|walltime \d{1,9} exceeded limit"
    r"|reason: {1,20}DeadlineExceeded",
    "timeout": _COLLECTIVE_TIMEOUT.pattern + r"|(?:socket|wait) timeout(?![=:\w])"
    r"|the launch timed out|timed out after \d{1,9} seconds waiting"
    r"|timed out initializing process group|client socket has timed out",
    "peer": r"connection (?:closed|reset) by (?:remote )?peer|remote process exited"
    r"|ncclRemoteError|NCCL communicator was aborted"
    r"|gloo.{0,200}(?:broken pipe|(?:read|write) error)|failed to recv, got 0 bytes",
    "library": r"CUBLAS_STATUS_(?:NOT_INIT|EXECUTION|INTERNAL|ALLOC)"
    r"|CUDNN_STATUS_(?:NOT_INIT|EXECUTION|INTERNAL|MAPP)"
    r"|ncclUnhandledCudaError|unhandled cuda error|failed to synchronize|Triton Error \[CUDA\]"
    r"|unable to find a valid cuDNN algorithm|cublas runtime error|unspecified launch failure",
}
_FAILURES = {kind: re.compile(pattern, re.IGNORECASE) for kind, pattern in _PATTERNS.items()}
_SURVIVED = re.compile(r"\b(?:skipping|retrying|recover|reducing|halving|Warning:)", re.IGNORECASE)
_BLAMES_LIBRARY = re.compile(r"CUBLAS_STATUS|CUDNN_STATUS|cuDNN|cublas|NCCL error")
_XID = re.compile(r"\bXid(?: \([^)]{0,40}\))?:? (\d{1,3})\b")
_FAILED_CALL = re.compile(r"(?:CUDA|HIP) (?:driver )?error|CUBLAS_STATUS|CUDNN_STATUS")
_LACKS_MEMORY = re.compile(r"out of memory|ALLOC_FAILED")
_NAMES_DEVICE = re.compile(r"CUDA|cuDNN|CUDNN|CUBLAS|NCCL|HIP error|unable to find an engine")

# Double-bit ECC, a failed remap, NVLink, off the bus, and memory errors. Not 63, which records a
# remap that worked.
HARDWARE_XIDS = frozenset({48, 64, 74, 79, 94, 95})
# Every line that the patterns above match holds one of these, in lower case. Other lines are never
# parsed.
KEYWORDS = (
    "assert", "cuda error", "cudaerror", "cuda_error", "cuda runtime", "cuda failure", "cudacheck",
    "[cuda]", "cublas", "cudnn", "nccl", "gloo",
    "xid", "uncorrectable", "off the bus", "is lost", "bit e", "illegal",
    "of memory", "memoryerror", "allocate memory", "oom-kill", "oom_kill", "oomkilled", "bad_alloc",
    "time limit", "runlimit", "exceeded limit", "deadline", "timeout", "timed out", "timing out",
    "watchdog", "barrier", "by peer", "remote p", "failed to",
    "launch failure", "hsa_status", "hsail", "access fault",
)  # fmt: skip


def classify(text: str) -> Symptom | None:
    """Return the kind of failure that a statement shows, and where in it, or None."""
    for kind, pattern in _FAILURES.items():
        found = pattern.search(text)
        if found is None:
            continue
        if kind == "out-of-memory" and _SURVIVED.search(text):
            return None
        return Symptom(kind, found.start())
    return None


def is_device_failure(error: BaseException | None) -> bool:
    """Whether an exception says that the GPU itself has failed, and not only that it is full."""
    # The text of another class would come from the job's own code, which the recorder must not run.
    if not isinstance(error, RuntimeError) or type(error).__str__ is not RuntimeError.__str__:
        return False
    text = str(error)
    return _FAILED_CALL.search(text) is not None and _LACKS_MEMORY.search(text) is None


def is_collective_timeout(text: str) -> bool:
    """Whether a rank gave up waiting for its peers, and not for a socket that it will retry."""
    return _COLLECTIVE_TIMEOUT.search(text) is not None


def names_device(message: str) -> bool:
    """Return whether an exception came from the GPU or one of its libraries."""
    return _NAMES_DEVICE.search(message) is not None


def blames_library(message: str) -> bool:
    """Whether cuBLAS, cuDNN or NCCL failed. They have no asserts, and only meet a dead context."""
    return _BLAMES_LIBRARY.search(message) is not None


def find_xids(text: str) -> list[int]:
    return [int(number) for number in _XID.findall(text)]
