"""NumPy's .npz, whose arrays are its columns."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator

from ..chunks import Chunk
from ..request import ScanRequest
from .npy import read_array


def read(request: ScanRequest) -> Iterator[Chunk]:
    try:
        with zipfile.ZipFile(request.path) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            if list(members) == ["arr_0"] and request.column is None:  # saved without a name
                request = request.for_only_column("arr_0")
            choice = request.choose(members)
            if len(choice.columns) > 1:
                raise request.holds_other(choice.label, "several arrays", "one")
            member = members[choice.label]
            size = max(member.file_size, 1)
            with archive.open(member) as stream:
                yield from read_array(stream, lambda: stream.tell() / size, request, choice.label)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise request.damaged(error) from None
