import gzip
import io
import sys

import pytest
from xopen import xopen

from replay.opening import DamagedArchive, as_text, open_binary, unpacked

TEXT = "".join(f"línea {number}\n" for number in range(20_000))
FORMATS = ["gz", "bz2", "xz", "zst"]


def write(path, data, format):
    with xopen(path, "wb", compresslevel=1, threads=0, format=format) as file:
        file.write(data)


@pytest.mark.parametrize("format", FORMATS)
def test_compression_is_known_by_content(tmp_path, format):
    write(tmp_path / "data", TEXT.encode("utf-16"), format)
    misnamed = (tmp_path / "data").rename(tmp_path / ("data.xz" if format == "gz" else "data.gz"))
    with open_binary(misnamed) as stream:
        assert as_text(stream).read() == TEXT


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_a_plain_file_in_any_unicode_encoding(tmp_path, encoding):
    (tmp_path / "data.gz").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    with open_binary(tmp_path / "data.gz") as stream:
        assert as_text(stream).read() == TEXT


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_archive_gives_its_start_and_then_one_kind_of_error(tmp_path, format):
    write(tmp_path / "data", TEXT.encode(), format)
    cut = io.BytesIO((tmp_path / "data").read_bytes()[:-20])
    lines = []
    with pytest.raises(DamagedArchive), unpacked(cut) as stream:
        lines.extend(as_text(stream))
    assert len(lines) > 1000
    assert TEXT.startswith("".join(lines))


def test_the_callers_stream_stays_open():
    file = io.BytesIO(gzip.compress(b"caf\xe9"))
    with unpacked(file) as stream:
        assert as_text(stream).read() == "caf\ufffd"
    assert file.tell() == len(file.getvalue())


def test_plain_files_need_no_compression_modules(monkeypatch):
    monkeypatch.setitem(sys.modules, "xopen", None)
    with unpacked(io.BytesIO(b"plain")) as stream:
        assert stream.read() == b"plain"
