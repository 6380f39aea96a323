"""What a cause rule returns, and the pieces that several rules share."""

from __future__ import annotations

from dataclasses import dataclass

from ...results.diagnosis import CauseId
from ...results.finding import DerivationLine, show
from ...shadow.edits import Edit
from ...shadow.protocol import Root
from ...text import counted, enumerated
from .study import FaultStudy

_MOST_ROOTS = 4
_MOST_LINES_QUOTED = 3
_LONGEST_QUOTE = 110
_MOST_TELLING_FIRST = ("input", "size", "buffer", "attribute", "parameter")


def _code_of(line: DerivationLine) -> str | None:
    """Return a line without its comment, if it is short enough for a sentence."""
    code = (line.text or "").partition("  #")[0]
    return code if 0 < len(code) <= _LONGEST_QUOTE and "`" not in code else None


def quoted(line: DerivationLine) -> str:
    """Return a line as a sentence's subject."""
    code = _code_of(line)
    return f"`{code}`, at {line.source}," if code else f"The line at {line.source}"


def _listed(roots: list[Root]) -> str:
    ordered = sorted(roots, key=lambda root: _MOST_TELLING_FIRST.index(root.kind))
    names = [_root(root) for root in ordered[:_MOST_ROOTS]]
    if len(ordered) > _MOST_ROOTS:
        names.append("more")
    return enumerated(names)


def _root(root: Root) -> str:
    if root.kind == "size":
        return f"the size of `{root.name}` ({root.value})"
    kind = f"the {root.kind} " if root.kind in ("buffer", "parameter") else ""
    return f"{kind}`{root.name}` ({root.value})"


def describe_index(study: FaultStudy) -> str:
    """Return a sentence on what a computed index was made from."""
    if not study.can_be_replayed:
        return _describe_recorded_index(study)
    source = study.source
    made_from = None
    if study.derivation.index_roots:
        made_from = _listed(study.derivation.index_roots)
    elif source:
        made_from = f"`{source.name}`"
    if line := study.derivation.index_line:
        sentence = f"{quoted(line)} makes the index {study.index}"
        sentence += f" from {made_from}" if made_from else ""
    else:
        sentence = f"The index is {study.index}"
        sentence += f", made from {made_from}" if made_from else ""
    if source and len(source.cells):
        with_cell = f"{sentence}: `{source.first}` is {show(source.held[0].item())}"
        if source.offset:
            return f"{with_cell}, and {show(int(source.offset))} is added to it."
        if not source.is_whole_rows and not source.copied:
            return f"{with_cell}."
    return f"{sentence}."


def _describe_recorded_index(study: FaultStudy) -> str:
    derivation = study.derivation
    source = study.source
    sentence = f"The index is {study.index}"
    if derivation.index_names:
        sentence = f"`{derivation.index_names[0]}` holds {study.index}"
    if source and len(source.cells):
        sentence += f", made from `{source.first}`, which is {show(source.held[0].item())}"
    lines = [_code_of(line) for line in derivation.lines if line.part == "index"]
    if nearest := [f"`{code}`" for code in lines if code][:_MOST_LINES_QUOTED]:
        return f"{sentence}. It goes back to {', and to '.join(nearest)}."
    if source or derivation.lines:
        return f"{sentence}."
    return f"{sentence}. The code that computed it is not part of any replay."


def describe_bound(study: FaultStudy) -> str:
    """Return a sentence on the indexed tensor, and on where its size comes from."""
    derivation = study.derivation
    roots = derivation.bound_roots
    places = "rows" if study.is_table else "places"
    size = "is empty" if study.bound == 0 else f"has {study.bound} {places}"
    indexed = f"`{derivation.indexed}`" if derivation.indexed else None
    is_stored = len(roots) == 1 and roots[0].kind != "attribute" and not derivation.bound_line
    if is_stored:
        return f"It indexes {_owner(roots[0], indexed)}, which {size}."
    if study.is_table and study.finding.module and not roots:
        return f"It indexes `{study.finding.module}`, which {size}."
    sentence = f"What {study.op_in_prose} indexes {size}."
    if indexed:
        sentence = f"It indexes {indexed}, which {size}."
    if derivation.bound_line:
        made_from = f", from {_listed(roots)}" if roots else ""
        sentence += f" {quoted(derivation.bound_line)} gives it that size{made_from}."
    return sentence


def _owner(root: Root, indexed: str | None) -> str:
    name = f"`{root.name}`"
    is_itself = indexed is None or root.name.endswith(indexed.strip("`").removeprefix("self."))
    return name if is_itself else f"{indexed}, sized by {name}"


def find_the_rest(study: FaultStudy) -> str:
    """Return the end of a fix that points to a scan, if a scan can find this fault."""
    return "" if study.why_not_scannable() else "; `replay scan` lists every sample that has it"


@dataclass(frozen=True)
class Fix:
    """A change that the user can make, what it costs, and how a replay can try it."""

    text: str
    code: str | None = None
    price: str | None = None
    edits: tuple[Edit, ...] = ()  # what the code does, and no more. Without any, it is untested.


@dataclass(frozen=True)
class Cause:
    """Why a fault happened, and its fixes with the best first."""

    id: CauseId
    title: str
    summary: str
    fixes: list[Fix]
    why_now: str | None = None


def checkpoint_price(study: FaultStudy, what: str) -> str:
    """Return the price of giving ``what`` another size."""
    if resumed := study.fault.record.resumed_from:
        return f"{what} changes shape, so {resumed} no longer fits and cannot be resumed as it is"
    return (
        f"{what} changes shape, so checkpoints saved so far no longer fit and cannot be "
        "resumed as they are"
    )


def first_batch_that(study: FaultStudy, what: str) -> str | None:
    """Return a sentence for `why_now`, if there is a clean batch to compare with."""
    others = counted(len(study.clean), "other is clean", "others are clean")
    return f"First recorded batch {what} ({others})." if study.clean else None
