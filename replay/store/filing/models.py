"""Complete a model's description with the bytes that it had to wait for."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator

from ...jsonform import to_json
from ..writer import Blob
from .events import Described


def complete_model(event: Described, data: Iterator[bytes]) -> dict[str, Blob]:
    """Fill in the record's constants, weight samples and digests. Returns its blobs."""
    record, code = event.record, next(data)
    keys: dict[Blob, str] = {}  # every layer tends to carry the same mask
    for row in (record.tensors[number] for number in event.constants):
        row.key = keys.setdefault(Blob.of(row.dtype, tuple(row.shape), next(data)), f"t{len(keys)}")
    probed = [next(data) for _ in event.probes]
    record.weights = [
        probe._replace(data=chunk.hex()) for probe, chunk in zip(event.probes, probed)
    ]
    record.weight_digest = hashlib.sha256(b"".join(probed)).hexdigest()[:16]
    contents = json.dumps([event.identity, to_json(record.tensors), [blob.digest for blob in keys]])
    record.digest = hashlib.sha256(contents.encode()).hexdigest()[:16]
    blobs = {key: blob for blob, key in keys.items()}
    return {"code": Blob.raw(code), **blobs} if code else blobs
