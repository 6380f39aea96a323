"""Run a scan of files to its end."""

import pytest

from replay.errors import ReplayError
from replay.scan.criterion import Criterion
from replay.scan.files import FileScan, ScanOptions

VOCAB = Criterion("range", ("input_ids", "ids"), high=9)


def scan_file(path, criteria, capture=None, progress=lambda done, total: None, **options):
    """Return the scan of one path or a list, for one test or a list."""
    paths = path if isinstance(path, list) else [path]
    criteria = criteria if isinstance(criteria, list) else [criteria]
    return FileScan(paths, criteria, ScanOptions(**options), capture, progress)


def hits(path, criterion=VOCAB, keys=("dataset_index", "position", "value", "count"), **options):
    rows = [hit.to_json() for found in scan_file(path, criterion, **options) for hit in found]
    return [tuple(row[key] for key in keys) for row in rows]


def totals(path, criterion=VOCAB, **options):
    scan = scan_file(path, criterion, **options)
    list(scan)
    return scan.totals


def failure(path, criterion=VOCAB, **options):
    with pytest.raises(ReplayError) as error:
        hits(path, criterion, **options)
    assert "\n" not in str(error.value)
    return str(error.value)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
