"""A clean copy differs from its input by the offending rows alone."""

import json
import os
import resource
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xopen import xopen

from replay.errors import ReplayError
from replay.scan.clean_copy import CleanCopy
from replay.scan.criterion import Criterion
from replay.scan.files import ScanOptions
from replay.scan.formats import json_document
from tests.scan.scanning import VOCAB, failure, hits, scan_file, totals, write

LABELS = Criterion("range", ("label",), high=2, bound=3)


def clean(data, target, criterion=VOCAB, **options):
    paths = data if isinstance(data, list) else [data]
    copy = CleanCopy(paths, target, format=options.get("format"))
    scan = scan_file(paths, criterion, **options)
    for found in scan:
        copy.drop(found)
    return copy.write(scan)


def refusal(data, target, criterion=VOCAB):
    with pytest.raises(ReplayError) as error:
        clean(data, target, criterion)
    return str(error.value)


# What lies between « and » is to go.
TEXTS = {
    "a.jsonl": '«{"ids": [10]}\n»\n{ "t": "é\\u00e9",  "ids":[1] }\n{"t": 1.50}\n'
    '«{"ids": [1, 11]}\n»{"ids": [2]}\n«{"ids": [12]}»',
    "array.json": '[\n  «{"t": "é", "ids": [10]},\n  »{"ids": [1e0]}«,\n  {"ids":\n [11]}»,'
    '\n  {"ids": [2]}«,\n  {"ids": [12]}»\n]\n',
    "columns.json": '{"t": ["é"«, "b"», "c"], "tags": ["x", "y"], "ids": [[1]«, [10]», [2]]}',
    "wrapped.json": '{"version": 1.0, "data": [«{"ids": [10]}, {"ids": [11]}, »{"t": "é", "ids": [1]}]}',
    "jq.json": '«{\n "ids": [10]\n}\n»{\n "ids": [1]\n}\n«{\n "ids": [11]\n}\n»',
    "a.csv": 'Café export\n\nt;ids\n"a\nb";[1]\n«"c ""\n\nd";"[1, 10]"\n»\né;N/A\n«e;[11]\n»"f";[2]',
    "a.tsv": "ids\tt\n«10\tx\n»1\té\n",
    "a.txt": "«10 1\n»1 2\n\n«3 11\n»4\n",
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    ("encoding", "mark", "newline"),
    [
        ("utf-8", "", "\n"),
        ("utf-8", "\ufeff", "\r\n"),
        ("utf-16-le", "\ufeff", "\r\n"),
        ("utf-16-be", "\ufeff", "\n"),
        ("utf-32-le", "", "\n"),
        ("cp1252", "", "\r"),
    ],
)
def test_text_keeps_every_other_byte(tmp_path, monkeypatch, name, encoding, mark, newline):
    monkeypatch.setattr(json_document, "_READ_CHARACTERS", 7)
    pieces = (mark + TEXTS[name].replace("\n", newline)).replace("»", "«").split("«")
    data = write(tmp_path / name, "".join(pieces).encode(encoding))
    clean(data, tmp_path / f"clean-{name}")
    assert (tmp_path / f"clean-{name}").read_bytes() == "".join(pieces[::2]).encode(encoding)
    assert data.read_bytes() == "".join(pieces).encode(encoding)
    assert len(os.listdir(tmp_path)) == 2


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([1, 10]), min_size=2, max_size=6),
    st.sampled_from(["records", "columns", "index", "split", "table"]),
    st.sampled_from([None, 2]),
)
def test_json_is_what_pandas_would_save_without_the_rows(tmp_path_factory, ids, orient, indent):
    folder = tmp_path_factory.mktemp("json")
    frame = pd.DataFrame({"t": [f"row {n}" for n in range(len(ids))], "ids": [[n] for n in ids]})
    frame.to_json(folder / "a.json", orient=orient, indent=indent)
    clean(folder / "a.json", folder / "b.json")
    expected = frame[[n < 10 for n in ids]].to_json(orient=orient, indent=indent)
    assert json.loads((folder / "b.json").read_text()) == json.loads(expected)
    assert 1 not in ids or (folder / "b.json").read_text() == expected


@pytest.mark.parametrize("name", ["b.jsonl", "b.jsonl.gz", "b.jsonl.zst", "b.jsonl.xz", "b"])
def test_the_copy_is_compressed_as_its_name_says(tmp_path, name):
    with xopen(tmp_path / "a.jsonl.gz", "w") as file:
        file.write('{"ids": [10]}\n{"ids": [1]}\n{"x": 1}\n')
    copied = clean(tmp_path / "a.jsonl.gz", tmp_path / name)
    assert (copied.dropped, copied.kept, copied.rows_not_checked) == (1, 2, 1)
    with xopen(tmp_path / name) as file:
        assert file.read() == '{"ids": [1]}\n{"x": 1}\n'
    assert (tmp_path / name).read_bytes().startswith(b"{") == (name == "b.jsonl")


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.arrow"])
def test_tables_keep_their_types_and_metadata(tmp_path, name):
    columns = {
        "ids": pa.array([[10], [1], None, [2, 11], [12], [3]], pa.list_(pa.int16())),
        "kind": pa.array(list("ababab")).dictionary_encode(),
        "when": pa.array(range(6), pa.timestamp("ns", "UTC")),
        "inner": [{"n": n} for n in range(6)],
    }
    table = pa.table(columns, metadata={"owner": "x"})
    if name == "a.parquet":
        pq.write_table(table, tmp_path / name, row_group_size=2, compression="zstd")
        read = pq.read_table
    else:
        new, reader = (
            (pa.ipc.new_file, pa.ipc.open_file)
            if "feather" in name
            else (pa.ipc.new_stream, pa.ipc.open_stream)
        )
        with new(tmp_path / name, table.schema) as writer:
            writer.write_table(table, 2)

        def read(path):
            return reader(path).read_all()

    clean(tmp_path / name, tmp_path / f"clean-{name}")
    before, after = read(tmp_path / name), read(tmp_path / f"clean-{name}")
    assert after.schema.equals(before.schema, check_metadata=True)
    assert after.equals(before.take([1, 2, 5]))


def test_a_folder_keeps_its_other_files_and_a_saved_dataset_loads(tmp_path):
    import datasets

    rows = datasets.Dataset.from_dict({"ids": [[10], [11], [1], [12], [2], [3]]})
    datasets.DatasetDict(train=rows, test=rows.select([2])).save_to_disk(
        tmp_path / "saved", num_shards={"train": 3}
    )
    clean(tmp_path / "saved", tmp_path / "clean")
    before, after = (datasets.load_from_disk(tmp_path / name) for name in ("saved", "clean"))
    assert (list(after["train"]["ids"]), list(after["test"]["ids"])) == ([[1], [2], [3]], [[1]])
    assert after["train"]._fingerprint != before["train"]._fingerprint

    files = {
        "train/a.jsonl": '{"ids": [1]}\n',
        "b.csv": "ids\n1\n",
        "README.md": "num_examples: 3",
        "x.jpg": "?",
    }
    for name, text in files.items():
        write(tmp_path / "loose" / name, text + ('{"ids": [10]}' if name.endswith("l") else ""))
    write(tmp_path / "loose/.git/HEAD", "")
    (tmp_path / "loose/loop").symlink_to(tmp_path / "loose")
    copied = clean(tmp_path / "loose", tmp_path / "out")
    written = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert {str(path.relative_to(tmp_path / "out")): path.read_text() for path in written} == files
    assert (copied.dropped, copied.kept, copied.files_not_checked) == (1, 2, 1)
    assert "README.md" in copied.warnings[0]

    clean([tmp_path / "loose/b.csv", tmp_path / "loose/train"], tmp_path / "several")
    assert (tmp_path / "several/train/a.jsonl").read_text() == files["train/a.jsonl"]


def test_what_rules_a_copy_out_is_refused_by_cause_and_nothing_is_written(tmp_path):
    data = write(tmp_path / "data/a.jsonl", '{"ids": [10]}\n')
    write(tmp_path / "tokens.bin", bytes(64))
    np.save(tmp_path / "data/b.npy", np.array([[1], [10]]))
    (tmp_path / "link.jsonl").symlink_to(data)
    write(tmp_path / "full/keep", "mine")
    before = sorted(tmp_path.rglob("*"))
    assert "would replace input" in refusal(data, data)
    assert "would replace input" in refusal(data, tmp_path / "link.jsonl")
    assert "lies inside" in refusal(data.parent, tmp_path / "data/clean")
    assert "new or an empty" in refusal(data.parent, tmp_path / "full")
    assert "is not a file" in refusal(data, tmp_path / "full")
    assert "End its name with .jsonl" in refusal(data, tmp_path / "b.parquet")
    assert "cannot write" in refusal(data, tmp_path / "gone/b.jsonl")
    assert "no rows" in refusal(tmp_path / "tokens.bin", tmp_path / "b.bin")
    assert "by position" in refusal(data.parent, tmp_path / "clean")
    assert sorted(tmp_path.rglob("*")) == before


def test_a_copy_that_fails_leaves_the_older_file(tmp_path):
    data = write(tmp_path / "a.jsonl", '{"ids": [10]}\n' + '{"ids": [1]}\n' * 10_000)
    older = write(tmp_path / "b.jsonl", "older")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, usual[1]))
    try:
        message = refusal(data, older)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert "cannot write" in message

    copy, scan = CleanCopy([data], older), scan_file(data, VOCAB)
    copy.drop(hit for found in scan for hit in found)
    write(data, '{"ids": [1]}\n{"ids": [10]}\n')
    with pytest.raises(ReplayError, match="changed while it was read"):
        copy.write(scan)
    assert (older.read_text(), len(os.listdir(tmp_path))) == ("older", 2)


def test_dropping_most_rows_or_the_wrong_thing_is_warned_of(tmp_path):
    data = write(tmp_path / "a.csv", "ids\n10\n11\n1\n")
    assert "most of the data, 2 of 3 rows" in clean(data, tmp_path / "b.csv").warnings[0]
    assert (
        "wrong mend: pads"
        in clean(data, tmp_path / "b.csv", replace(VOCAB, wrong_mend="pads")).warnings[0]
    )


def test_a_table_with_an_unknown_suffix_is_read_by_naming_its_format(tmp_path):
    data = write(tmp_path / "data/a.dat", "t|ids\na|1\nb|10\n")
    assert "--format csv" in failure(data)
    with pytest.raises(ReplayError, match="not a format"):
        ScanOptions(format="xls")
    clean(data, tmp_path / "b.dat", format="CSV")
    assert (tmp_path / "b.dat").read_text() == "t|ids\na|1\n"
    write(tmp_path / "data/b.jsonl", '{"ids": [11]}\n')
    assert hits(data.parent, keys=("value",), format="csv") == [(10,), (11,)]
    assert hits(write(tmp_path / "c.txt", "t\tids\na\t12\n"), keys=("value",), format="tsv") == [
        (12,)
    ]


@pytest.mark.parametrize(
    ("last", "is_totals"),
    [
        ("Total,12", True),
        ("Grand total:,99", True),
        (",12", True),
        ("SUMME,12\n,", True),
        ("f,12", False),
        (",13", False),
    ],
)
def test_a_row_of_totals_is_called_that_and_sizes_no_fix(tmp_path, last, is_totals):
    path = write(tmp_path / "a.csv", f"name,label\na,1\nb,2\ntotal,5\nd,2\ne,2\n{last}\n")
    assert hits(path, LABELS, ("line", "note")) == [
        (4, None),
        (7, "a row of totals" if is_totals else None),
    ]
    assert (totals(path, LABELS).size_needed == 6) == is_totals


CAPPED = """
import resource, sys
from replay.errors import ReplayError
import pathlib
from replay.scan.criterion import Criterion
from replay.scan.files import FileScan, ScanOptions
with open("/proc/self/statm") as status:
    cap = int(status.read().split()[0]) * resource.getpagesize() + (600 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        list(FileScan([pathlib.Path(path)], [Criterion("range", ("ids",), 9)], ScanOptions()))
    except ReplayError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the memory as Linux counts it")
def test_a_gigabyte_in_a_small_archive_is_refused_under_a_memory_cap(tmp_path):
    starts = {
        "a.jsonl.gz": ('{"ids": [1]}\n{"t": "', "x"),
        "b.jsonl.zst": ('{"ids": [1], "t": "', "x"),
        "a.json.bz2": ('[{"ids": [1]}, {"t": "', "x"),
        "b.json.gz": ('{"ids": [', "[1],"),
        "a.csv.xz": ("ids\n1\n", "1"),
        "b.csv.gz": ("ids,t\n1,", '"' + "x" * 1020 + '\n",'),
        "a.txt.gz": ("", "1"),
    }
    for name, (start, filler) in starts.items():
        pieces = []
        for text in (start, filler * ((1 << 22) // len(filler))):
            with xopen(tmp_path / name, "w", compresslevel=1, threads=0) as file:
                file.write(text)
            pieces.append((tmp_path / name).read_bytes())
        write(tmp_path / name, pieces[0] + pieces[1] * 256)
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *starts], cwd=tmp_path, capture_output=True, text=True
    )
    assert ["than the limit of" in line for line in done.stdout.splitlines()] == [True] * len(
        starts
    ), done
