"""Put a derivation into sentences, in the user's own names."""

from __future__ import annotations

from ...diagnosis import DerivationLine
from ...finding import show
from ...shadow.derivation.result import Root
from .study import FaultStudy

_MOST_ROOTS = 4
_LONGEST_QUOTE = 90
_MOST_TELLING_FIRST = ("input", "size", "buffer", "attribute", "parameter")


def quoted(line: DerivationLine) -> str:
    """Return a line as a sentence's subject."""
    code = (line.text or "").partition("  #")[0]
    if not code or len(code) > _LONGEST_QUOTE or "`" in code:
        return f"The line at {line.source}"
    return f"`{code}`, at {line.source},"


def _listed(roots: list[Root]) -> str:
    ordered = sorted(roots, key=lambda root: _MOST_TELLING_FIRST.index(root.kind))
    names = [_root(root) for root in ordered[:_MOST_ROOTS]]
    if len(ordered) > _MOST_ROOTS:
        names.append("more")
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _root(root: Root) -> str:
    if root.kind == "size":
        return f"the size of `{root.name}` ({root.value})"
    kind = f"the {root.kind} " if root.kind in ("buffer", "parameter") else ""
    return f"{kind}`{root.name}` ({root.value})"


def describe_index(study: FaultStudy) -> str:
    """Return a sentence on what a computed index was made from."""
    derivation = study.derivation
    source = study.trace.source
    line = derivation.index_line
    sentence = f"{quoted(line)} makes the index {study.index}" if line else f"The index is {study.index}"
    if derivation.index_roots:
        sentence += f"{'' if line else ', made'} from {_listed(derivation.index_roots)}"
    elif source:
        sentence += f"{'' if line else ', made'} from `{source.name}`"
    elif not study.can_be_replayed:
        sentence += ". No field of the batch holds it, and the code that computed it cannot be replayed"
    if source and len(source.cells) and source.offset:
        held = show(source.held[0].item())
        return f"{sentence}: `{source.first}` is {held}, and {show(int(source.offset))} is added to it."
    return f"{sentence}."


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
    sentence = f"It indexes {indexed}, which {size}." if indexed else f"What {study.op_in_prose} indexes {size}."
    if derivation.bound_line:
        made_from = f", from {_listed(roots)}" if roots else ""
        sentence += f" {quoted(derivation.bound_line)} gives it that size{made_from}."
    return sentence


def _owner(root: Root, indexed: str | None) -> str:
    name = f"`{root.name}`"
    is_itself = indexed is None or root.name.endswith(indexed.strip("`").removeprefix("self."))
    return name if is_itself else f"{indexed}, sized by {name}"
