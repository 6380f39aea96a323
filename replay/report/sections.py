"""The report in words: labelled sections that the terminal and the HTML page both show."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from ..store.format import Json
from ..text import counted, number_ranges

_SHOWN = 5
_BANNERS = {"reproduced": "REPRODUCED on CPU", "not-reproduced": "NOT REPRODUCED", "inconclusive": "INCONCLUSIVE"}
_ENDINGS = {
    "assert": "A device-side assert",
    "out-of-memory": "Out of memory",
    "exception": "An ordinary exception",
    "signal": "A signal",
    "success": "The job finished",
    "unknown": "The capture does not show how",
}
_ROLES = {"pad": "the tokenizer's pad token", "added": "an added token", "special": "a special token"}
_HARDWARE_XIDS = {48, 63, 64, 79, 94, 95}


class Code(str):
    """A line to copy: never wrapped."""


class Section(NamedTuple):
    label: str
    lines: list[str]
    starts_group: bool = False


def banner(report: Json) -> str:
    return _BANNERS[report["verdict"]]


def sections(report: Json) -> list[Section]:
    parts = [*(_fault(report) if report["verdict"] == "reproduced" else _no_fault(report)), *_context(report)]
    return [part for part in parts if part.lines]


def _capped(lines: list[str], noun: str) -> list[str]:
    return (
        lines
        if len(lines) <= _SHOWN + 1
        else [*lines[:_SHOWN], f"and {len(lines) - _SHOWN} more {noun}; --json lists them"]
    )


def _moment(report: Json) -> str:
    fault = report["fault"]
    step = None if fault["step"] is None else f"step {fault['step']}"
    step = f"global step {fault['global_step']} ({step} of this attempt)" if fault["global_step"] is not None else step
    text = ", ".join(filter(None, [f"rank {fault['rank']} of {report['world_size']}", fault["phase"], step]))
    return f"{text}, resumed from {fault['resumed_from']}" if fault["resumed_from"] else text


def _fault(report: Json) -> Iterator[Section]:
    fault, cause = report["fault"], report["cause"]
    kind = fault["path"][-1]["type"] if fault["path"] else None
    module = (
        "outside the model" if fault["module"] is None else f"in {fault['module'] or 'the forward of the model itself'}"
    )
    site = ", ".join(
        filter(None, [f"{fault['op']} {module}", kind, fault["source"] and f"called from {fault['source']}"])
    )
    yield Section("Where", [_moment(report), site])
    details = []
    if fault["token"] is not None:
        role = fault["token_role"]
        details.append(
            ", ".join(filter(None, [repr(fault["token"]), role and _ROLES.get(role, f"the tokenizer's {role} token")]))
        )
    if fault["count"] > 1:
        details.append(f"{fault['count']} of {fault['size']} values" + (", all masked" if fault["all_masked"] else ""))
    if fault["input"] and fault["input"] not in fault["description"]:
        details.append(f"it comes from {fault['input']}")
    yield Section("Value", [fault["description"], *(["; ".join(details)] if details else [])])
    samples = [line for sample in report["samples"][: _SHOWN + 1] for line in _sample(sample)]
    extra = len(report["samples"]) - _SHOWN - 1
    none = ["None identified."]
    yield Section("Sample", [*samples, *([f"and {extra} more; --json lists them"] if extra > 0 else [])] or none)
    if cause:
        yield Section("Cause", [cause["summary"]])
        yield Section("Why now", [cause["why_now"]])
        yield from _fixes(report)


def sample_name(sample: Json) -> str:
    row = "the whole batch" if sample["batch_row"] is None else f"batch row {sample['batch_row']}"
    if sample["dataset_index"] is not None:
        return f"dataset row {sample['dataset_index']} ({row})"
    return row if sample["stream_position"] is None else f"position {sample['stream_position']} of the stream ({row})"


def _sample(sample: Json) -> Iterator[str]:
    length, padded = sample["length"], sample["padded_to"]
    size = "" if length is None else f": {length} tokens" + (f", padded to {padded}" if padded > length else "")
    yield sample_name(sample) + size
    if "text" in sample:
        yield f"  {sample['text'][:400]}{'...' if len(sample['text']) > 400 else ''}"


def _fixes(report: Json) -> Iterator[Section]:
    cause, lines = report["cause"], []
    remedies = cause["remedies"]
    for number, remedy in enumerate(remedies, 1):
        mark = f"{number}. " if len(remedies) > 1 else ""
        lines.append(f"{mark}{remedy['text']}{':' if remedy['code'] else '.'}")
        lines += [Code(remedy["code"])] if remedy["code"] else []
        lines += [f"{' ' * len(mark)}Price: {remedy['price']}."] if remedy["price"] else []
    yield Section("Fix", lines, starts_group=True)
    passes = (
        "the failing batch passes replay"
        if report["fault"]["evidence"] == "replay"
        else "the recorded operand passes the op's rule"
    )
    outcomes = {
        "passed": passes,
        "second-fault": "this fault goes, and another follows",
        "failed": "the batch still fails",
    }
    proofs = []
    for proof in (*outcomes, "untested"):
        if numbers := [str(n) for n, remedy in enumerate(remedies, 1) if remedy["proof"] == proof]:
            name = "this fix" if len(remedies) == 1 else f"fix {' or '.join(numbers)}"
            proofs.append(
                f"With {name}, {outcomes[proof]}."
                if proof in outcomes
                else f"Untested: {name.replace(' or ', ' and ')}."
                if len(remedies) > 1
                else "Untested."
            )
    yield Section("Proof", [" ".join(proofs)])
    if cause["next_fault"]:
        yield Section("Next", [f"A second fault waits behind this one: {cause['next_fault']['summary']}."])


def _no_fault(report: Json) -> Iterator[Section]:
    if report["fault"]["rank"] is not None:
        yield Section("Where", [f"The assert came from {_moment(report)}."])
    suspects = [
        ", ".join(filter(None, [s["op"] + (f" in {s['module']}" if s["module"] else ""), s["source"]]))
        + f" (rank {s['rank']}, step {s['step']}): {s['why']}"
        for s in report["suspects"]
    ]
    yield Section("Suspect", _capped(suspects, "ops"))
    ops = ", ".join(
        f"{c['op']} x{c['count']} ({'replayed' if c['evidence'] == 'replay' else 'recorded'})"
        for c in report["checked"]
    )
    total = counted(len(report["batches"]), "batch", "batches")
    clean = sum(batch["status"] == "clean" for batch in report["batches"])
    yield Section(
        "Checked",
        [f"{clean} of {total} clean. {ops or 'No asserting op was seen.'}"],
    )
    if report["verdict"] == "not-reproduced" and report["ended"] == "assert":
        yield from _hardware(report)


def _hardware(report: Json) -> Iterator[Section]:
    ranks = [rank for rank in report["ranks"] if rank["role"] == "asserted"]
    lines = []
    for rank in ranks[:_SHOWN]:
        gpu = rank["gpu"] or {}
        facts = [gpu.get("name"), gpu.get("uuid"), gpu.get("driver") and f"driver {gpu['driver']}"]
        lines.append(
            f"rank {rank['rank']} on {rank['host']}: {', '.join(map(str, filter(None, facts))) or 'no GPU is recorded'}"
        )
        ecc, xids = gpu.get("new_ecc_errors"), gpu.get("xids")
        hardware = (
            " (of the kind that hardware causes)"
            if isinstance(xids, list) and any(x in _HARDWARE_XIDS for x in xids)
            else ""
        )
        lines.append(
            f"New uncorrected ECC errors: {'unknown' if ecc is None else ecc}. "
            f"Xid events: {'unknown' if xids is None else xids or 'none'}{hardware}."
            + (" A memory row could not be remapped." if gpu.get("row_remap_failed") else "")
        )
    yield Section("GPU", lines or ["The capture does not show which rank asserted."], starts_group=True)
    first = (ranks[0]["gpu"] or {}) if ranks else {}
    advice = (
        "A faulty GPU, a driver or kernel bug, or memory that another kernel overwrote could do this. None is proven. "
    )
    test = "Resume on another GPU: if the job passes this step there, test this one:"
    yield Section(
        "Next",
        [
            advice + test,
            Code(shlex.join(["dcgmi", "diag", "-r", "3", *(["-i", str(first["uuid"])] if first.get("uuid") else [])])),
            Code("sudo dmesg | grep Xid"),
        ],
    )


def _context(report: Json) -> Iterator[Section]:
    yield Section("Ranks", _ranks(report), starts_group=True)
    yield Section(
        "Ended",
        [": ".join(filter(None, [_ENDINGS[report["ended"]], report["ended_detail"]])).rstrip(".") + "." + _log(report)],
    )
    yield Section("Weights", _weights(report))
    gaps = [
        f"{gap['what'][:1].upper()}{gap['what'][1:]}. To settle it, {gap['remedy']}." for gap in report["not_checked"]
    ]
    yield Section("Unchecked", _capped(gaps, "things"))
    yield Section("Warning", _capped(report["warnings"], "warnings"))
    yield Section("Note", report["notes"])


def _ranks(report: Json) -> list[str]:
    first, lines = report["fault"]["rank"], []
    failing = [
        b
        for b in report["batches"]
        if b["status"] == "fails" and (b["rank"], b["step"]) != (first, report["fault"]["step"])
    ]
    if failing:
        where = number_ranges(list({batch["rank"] for batch in failing}))
        lines.append(f"{counted(len(failing), 'other batch fails', 'other batches fail')} too, on rank {where}.")
    if bystanders := [rank for rank in report["ranks"] if rank["role"] == "bystander"]:
        who = f"Rank{'s' * (len(bystanders) > 1)} {number_ranges([rank['rank'] for rank in bystanders])}"
        waiting = "died waiting for" if any(rank["lost_a_peer"] for rank in bystanders) else "only went down with"
        lines.append(f"{who}: clean batches" + ("." if report["ended"] == "success" else f"; {waiting} rank {first}."))
    return lines


def _log(report: Json) -> str:
    log = report["log"]
    if not log or log["agrees"] is None:
        return ""
    if log["agrees"]:
        return f" The log's kernel, {log['kernel']}, agrees with the replay."
    return (
        f" The log's kernel, {log['kernel']}, disagrees with the replay: it belongs to {' or '.join(log['ops'][:3])}."
    )


def _weights(report: Json) -> list[str]:
    weights, lines = report["weights"], []
    if weights["finite"] is False and (report["cause"] or {}).get("id") != "non-finite-values":
        since = "" if weights["non_finite_since"] is None else f" since step {weights['non_finite_since']}"
        lines.append(f"They were non-finite{since}: {', '.join(weights['non_finite'][:3])}.")
    if checkpoint := weights["checkpoint"]:
        same = {
            True: "The checkpoint matches the weights sampled at the crash.",
            False: "The checkpoint's weights are not those of the crash, so what they show is only a hint.",
            None: "The capture cannot tell whether the checkpoint's weights are those of the crash.",
        }
        lines.append(same[checkpoint["same"]])
        if checkpoint["missing"]:
            lines.append(
                f"It lacks {counted(len(checkpoint['missing']), 'parameter')}, such as {checkpoint['missing'][0]}."
            )
        module = checkpoint["first_non_finite"]
        found = f"The first module whose output is not finite is {module or 'the model itself'}."
        lines.append("Every output that could be computed is finite." if module is None else found)
    return lines
