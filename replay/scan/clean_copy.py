"""Write the data again without its offending samples, and with all else as it was."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import ReplayError
from ..opening import open_binary
from ..overwriting import refuse_overwrite, replacing
from ..text import counted
from .criterion import Criterion
from .export import writing
from .files import FileScan
from .formats import compression_by_name, format_by_name, format_of, module_for
from .hits import Hit
from .request import ScanRequest
from .shards import TOOL_FOLDERS, Shard, find_shards, sorted_entries

_ANY_TEST = Criterion("range", (), 0)


class Copied(NamedTuple):
    """What a clean copy lacks and holds. The fields are the JSON's keys."""

    path: str
    dropped: int
    kept: int  # checked or not
    rows_not_checked: int
    files_not_checked: int
    warnings: list[str]


class CleanCopy:
    """Notes a scan's hits as they come, and then writes the copy.

    What rules a copy out is refused on construction, which is before the slow work.
    """

    def __init__(
        self,
        data: Sequence[Path],
        target: Path,
        captures: Sequence[Path] = (),
        format: str | None = None,
    ) -> None:
        self._data = data
        self._target = target
        self._is_one_file = len(data) == 1 and not data[0].is_dir()
        self._dropped: defaultdict[str, bytearray] = defaultdict(bytearray)  # a byte for each row
        shards = [shard.path for shard in find_shards(data) if not shard.left_out]
        self._versions = {path: _version(path) for path in shards}
        refuse_overwrite(target, [*data, *shards], captures)
        self._refuse_bad_target(shards)
        if self._is_one_file:
            self._refuse_other_format(ScanRequest(data[0], _ANY_TEST, format=format))
        with writing(target):
            tempfile.TemporaryFile(dir=target.resolve().parent).close()

    def _refuse_bad_target(self, shards: list[Path]) -> None:
        target = self._target
        for folder in filter(Path.is_dir, self._data):
            if target.resolve().is_relative_to(folder.resolve()):
                raise ReplayError(
                    f"{target} lies inside {folder}, whose loader would read both. "
                    "Choose a place outside."
                )
        if self._is_one_file:
            if target.exists() and not target.is_file():
                raise ReplayError(
                    f"{target} is not a file, and {self._data[0]} is. Name a file for the copy."
                )
            return
        for folder in (shard.parent for shard in shards if shard.suffix == ".arrow"):
            if (folder / "dataset_info.json").is_file() and not (folder / "state.json").exists():
                raise ReplayError(
                    f"{folder} is a `datasets` cache, which is made again from its source. "
                    "Copy the files that it was loaded from, or a folder that save_to_disk wrote."
                )
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise ReplayError(
                f"{target} exists, and the copy is a folder. Name a new or an empty one."
            )
        names = [path.resolve().name if path.is_dir() else path.name for path in self._data]
        if len(set(names)) < len(names):
            raise ReplayError(
                "two of the paths have the same name, so their copies would too. "
                "Copy them one by one."
            )

    def _refuse_other_format(self, request: ScanRequest) -> None:
        with request.reading_errors():
            known = format_of(request)
        _refuse_without_rows(request)
        named = format_by_name(self._target)
        if named not in (None, known, format_by_name(request.path)):
            raise ReplayError(
                f"the copy of {request.path} is {known.title} too, which {self._target} does not "
                f"say. End its name with {known.suffixes[0]}."
            )
        if compression_by_name(self._target) and not known.streams:
            raise ReplayError(
                f"a {known.title} file is not compressed as a whole. "
                f"Leave that suffix off {self._target}."
            )

    def drop(self, hits: Iterable[Hit]) -> None:
        """Note rows to leave out. Those of a file must come in order."""
        for hit in hits:
            rows = self._dropped[hit.file]
            if hit.file_row is not None:
                rows += bytes(hit.file_row - len(rows))
                rows.append(1)

    def warnings(self, scan: FileScan) -> list[str]:
        """Return why this copy may not be what the user wants, to say before it is written."""
        found = []
        criterion = scan.totals.criterion
        if criterion.wrong_mend:
            found.append(
                f"Dropping rows is likely the wrong mend: {criterion.wrong_mend}. "
                "See `replay diagnose`."
            )
        rows = _rows_in(scan)
        if scan.found * 2 > rows:
            found.append(
                f"The copy lacks most of the data, {scan.found} of {counted(rows, 'row')}. "
                "So many offenders usually mean that the model or the preprocessing needs the fix."
            )
        if scan.found and any(_states_its_size(path / "README.md") for path in self._data):
            found.append(
                "The copy's README.md still states the old number of rows. "
                "Delete its dataset_info block, or load_dataset will refuse the copy."
            )
        return found

    def write(self, scan: FileScan) -> Copied:
        for shard in scan.shards_with_hits.values():
            _refuse_without_rows(scan.request_for(shard))
        with writing(self._target):
            if self._is_one_file:
                self._write_file(scan)
            else:
                self._write_folder(scan)
        return Copied(
            str(self._target),
            dropped=scan.found,
            kept=_rows_in(scan) - scan.found,
            rows_not_checked=max(test.not_checked("row") for test in scan.tests),
            files_not_checked=max(test.not_checked("file") for test in scan.tests),
            warnings=self.warnings(scan),
        )

    def _write_file(self, scan: FileScan) -> None:
        (shard,) = scan.shards
        # A name that says nothing leaves the compression as it was.
        says_how = format_by_name(self._target) or compression_by_name(self._target)
        with replacing(self._target) as draft:
            self._copy_rows(scan, shard, draft, self._target if says_how else shard.path)
            self._refuse_if_changed()

    def _write_folder(self, scan: FileScan) -> None:
        changed = scan.shards_with_hits
        target = self._target.resolve()
        changed_folders = {path.parent for path in changed}
        with tempfile.TemporaryDirectory(".tmp", ".replay-", target.parent) as holder:
            draft = Path(holder, "copy")
            for source, copy in self._files(draft, {shard.path for shard in scan.shards}):
                copy.parent.mkdir(parents=True, exist_ok=True)
                if source in changed:
                    self._copy_rows(scan, changed[source], copy, source)
                elif source.name == "state.json" and source.parent in changed_folders:
                    self._copy_state(source, copy)
                else:
                    shutil.copyfile(source, copy)
            self._refuse_if_changed()
            draft.replace(target)

    def _copy_rows(self, scan: FileScan, shard: Shard, copy: Path, name: Path) -> None:
        """Copy a file without its offenders, compressed as the suffix of ``name`` says."""
        from xopen import xopen

        compression = compression_by_name(name)
        request = scan.request_for(shard)
        with copy.open("wb") as file, xopen(file, "wb", threads=0, format=compression) as sink:
            if shard.path not in scan.shards_with_hits:
                with open_binary(shard.path) as stream:
                    shutil.copyfileobj(stream, sink)
                return
            try:
                module_for(request).copy(request, self._dropped[str(shard.path)], sink)
            except (ValueError, NotImplementedError) as error:  # in a part that was not scanned
                raise request.damaged(error) from None

    def _refuse_if_changed(self) -> None:
        for path, version in self._versions.items():
            if _version(path) != version:
                raise ReplayError(
                    f"{path} changed while it was read, so no copy was written. Scan it again."
                )

    def _files(self, draft: Path, scanned: set[Path]) -> Iterator[tuple[Path, Path]]:
        """Yield each file to copy, with its place in the copy."""
        for path in self._data:
            if not path.is_dir():
                yield path, draft / path.name
                continue
            root = draft if len(self._data) == 1 else draft / path.resolve().name
            for file in _files_under(path, {os.path.realpath(path)}):
                if file in scanned or not file.match("cache-*.arrow"):  # such a cache is stale
                    yield file, root / file.relative_to(path)

    def _copy_state(self, source: Path, copy: Path) -> None:
        """Copy state.json with a new fingerprint, or `datasets` would reuse the old results."""
        state = json.loads(source.read_bytes())
        if isinstance(state, dict) and "_fingerprint" in state:
            digest = hashlib.sha256(str(state["_fingerprint"]).encode())
            for rows in self._dropped.values():
                digest.update(rows)
            state["_fingerprint"] = digest.hexdigest()[:16]
        copy.write_text(json.dumps(state, indent=2))


def has_clean_copy(scan: FileScan) -> bool:
    """Whether rows can be left out of each file that has an offender."""
    shards = scan.shards_with_hits.values()
    return not any(format_of(scan.request_for(shard)).no_copy for shard in shards)


def _rows_in(scan: FileScan) -> int:
    return max(test.rows + test.not_checked("row") for test in scan.tests)


def _refuse_without_rows(request: ScanRequest) -> None:
    if why := format_of(request).no_copy:
        raise ReplayError(f"{request.path} has no clean copy: {why}.")


def _files_under(folder: Path, seen: set[str]) -> Iterator[Path]:
    for path in sorted_entries(folder):
        if path.is_file():
            yield path
        elif path.is_dir() and path.name not in TOOL_FOLDERS and os.path.realpath(path) not in seen:
            seen.add(os.path.realpath(path))  # a link may lead back
            yield from _files_under(path, seen)


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _states_its_size(readme: Path) -> bool:
    return readme.is_file() and b"num_examples:" in readme.read_bytes()
