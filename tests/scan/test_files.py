import csv
import gzip
import json
import math
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replay.errors import ReplayError
from replay.scan import columns
from replay.scan.criterion import Criterion
from replay.scan.export import hit_writer
from replay.scan.hits import Hit
from tests.scan.scanning import VOCAB, failure, hits, scan_file, totals

LENGTH = Criterion("length", ("ids",), high=2)
MARKERS = Criterion("count", ("ids",), high=1, marker=7)
FORMATS = ("data.parquet", "data.feather", "data.arrow", "data.jsonl", "data.jsonl.gz")


def save(path, table, rows_per_batch=2):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(table)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=rows_per_batch)
    elif path.suffix in (".feather", ".arrow"):
        with (pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream)(
            path, table.schema
        ) as writer:
            writer.write_table(table, rows_per_batch)
    else:
        text = "".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode()
        path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def save_dataset(folder, *shards):
    for at, ids in enumerate(shards):
        save(folder / f"data-{at}.arrow", {"ids": ids})
    files = [{"filename": f"data-{at}.arrow"} for at in range(len(shards))]
    (folder / "state.json").write_text(json.dumps({"_data_files": files}))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("criterion", "column", "expected"),
    [
        (VOCAB, [[0, 9], None, [], [1, None, 10, -1], [12]], [(3, [2], 10, 2), (4, [0], 12, 1)]),
        (VOCAB, [9, None, 10], [(2, None, 10, 1)]),
        (VOCAB, [[[1], None, [], [2, 11]], [[3]]], [(0, [3, 1], 11, 1)]),
        (VOCAB, pa.array([[1], [2, 200]], pa.large_list(pa.uint8())), [(1, [1], 200, 1)]),
        (VOCAB, pa.array([[1, 2], [3, 4], [5, 10]], pa.list_(pa.int16(), 2)), [(2, [1], 10, 1)]),
        (VOCAB, pa.array([3, 10, 3]).dictionary_encode(), [(1, None, 10, 1)]),
        (Criterion("range", ("ids",), 0), [False, True], [(1, None, 1, 1)]),
        (Criterion("range", ("ids",), 2, ignore=-100), [[-100, 2], [-100, -1]], [(1, [1], -1, 1)]),
        (
            Criterion("range", ("ids",), 1),
            [[0.5, math.nan], [1.0], [-math.inf, 1.5]],
            [(0, [1], "nan", 1), (2, [0], "-inf", 2)],
        ),
        (LENGTH, [[1, 2], None, [1, 2, 3, 4]], [(2, [2], 4, 2)]),
        (LENGTH, [[[1], [2], [3]], [[1], [1, 2, 3], [1, 2, 3]]], [(1, [1, 2], 3, 2)]),
        (MARKERS, [[7, 1], [7, 1, 7, 7]], [(1, [2], 3, 2)]),
    ],
)
def test_every_format_finds_the_same_offenders(tmp_path, name, criterion, column, expected):
    assert (
        hits(save(tmp_path / name, {"text": ["a"] * len(column), "ids": column}), criterion)
        == expected
    )


@pytest.mark.parametrize("name", FORMATS)
def test_dotted_paths(tmp_path, name):
    table = {
        "a": [None, {"t": "x", "b": {"ids": [1, 10]}}],
        "turns": [[{"ids": [1]}, {"ids": [11]}], []],
        "c.d": [12, 0],
    }
    path = save(tmp_path / name, table)
    assert hits(path, column="a.b.ids") == [(1, [1], 10, 1)]
    assert hits(path, column="turns.ids") == [(0, [1, 0], 11, 1)]
    assert hits(path, column="c.d") == [(0, None, 12, 1)]
    assert "not numbers" in failure(path, column="a")


SEQUENCE = st.none() | st.lists(st.none() | st.sampled_from([-1, 0, 7, 7, 9, 10]), max_size=4)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.none() | st.lists(SEQUENCE, max_size=3), min_size=1, max_size=12))
def test_arrow_and_plain_python_agree(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("agree")
    table = {"ids": pa.array([*rows, [[1]]], pa.list_(pa.list_(pa.int32())))}
    # JSON cannot tell a list of null sequences from a sequence of nulls.
    criteria = [VOCAB, MARKERS] + (
        [] if any(row and not any(s is not None for s in row) for row in rows) else [LENGTH]
    )
    paths = [save(folder / name, table, 5) for name in ("a.jsonl", "a.parquet", "a.arrow")]
    for criterion in criteria:
        assert hits(paths[0], criterion) == hits(paths[1], criterion) == hits(paths[2], criterion)
        assert (
            len(
                {
                    (total.rows, total.extremes)
                    for total in (totals(path, criterion) for path in paths)
                }
            )
            == 1
        )


@pytest.mark.parametrize("name", FORMATS)
def test_large_inputs_stream_in_order_with_progress(tmp_path, name, monkeypatch):
    monkeypatch.setattr(columns, "_BATCH_VALUES", 101)
    path = save(
        tmp_path / name, {"ids": [[None, 10 if row % 7 == 0 else 1] for row in range(2500)]}, 400
    )
    reports = []
    scan = scan_file(path, VOCAB, progress=lambda done, total: reports.append((done, total)))
    steps = list(scan)
    assert [hit.dataset_index for found in steps for hit in found] == list(range(0, 2500, 7))
    assert (scan.totals.rows, scan.totals.found) == (2500, 358)
    assert len(steps) >= 3
    assert reports == sorted(reports)
    assert reports[-1] == (path.stat().st_size,) * 2


def test_the_likeliest_column_wins_unless_one_is_named(tmp_path):
    path = save(tmp_path / "a.parquet", {"ids": [10], "input_ids": [11]})
    assert totals(path).columns == ("input_ids",)
    assert hits(path, column="ids") == [(0, None, 10, 1)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_json_lines_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    lines = ["", '{"text": "é"}', "  ", '{"ids": [1]}', "", '{"ids": [1, 10]}']
    (tmp_path / "a.jsonl").write_bytes(newline.join(lines).encode(encoding))
    assert hits(tmp_path / "a.jsonl", keys=("dataset_index", "line", "value")) == [(2, 6, 10)]


def test_rows_are_counted_across_shards_and_within_splits(tmp_path):
    save(tmp_path / "data/train-00001-of-00002.jsonl", {"ids": [1, 11]})
    save(tmp_path / "data/train-00000-of-00002.parquet", {"ids": [10, 1, 1]})
    save(tmp_path / "data/test-00000-of-00001.parquet", {"ids": [1, 12]})
    save(tmp_path / ".cache/old.parquet", {"ids": [13]})
    (tmp_path / "README.md").write_text("tokens")
    found = hits(tmp_path, keys=("split", "dataset_index", "value"))
    assert found == [("test", 1, 12), ("train", 0, 10), ("train", 4, 11)]


def test_saved_datasets_follow_their_manifests(tmp_path):
    save_dataset(tmp_path / "train", [1, 1], [10])
    save_dataset(tmp_path / "held out", [11])
    save(tmp_path / "train/cache-1.arrow", {"ids": [12]})
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "held out"]}')
    keys = ("split", "dataset_index", "file")
    assert hits(tmp_path / "train", keys=keys) == [(None, 2, str(tmp_path / "train/data-1.arrow"))]
    assert hits(tmp_path, keys=keys[:2]) == [("train", 2), ("held out", 0)]


@pytest.mark.parametrize("name", ["../outside.arrow", "ABSOLUTE", "link.arrow"])
def test_a_manifest_cannot_reach_outside_its_folder(tmp_path, name):
    outside = save(tmp_path / "outside.arrow", {"ids": [10]})
    save_dataset(tmp_path / "saved", [1])
    (tmp_path / "saved/link.arrow").symlink_to(outside)
    state = {"_data_files": [{"filename": name.replace("ABSOLUTE", str(outside))}]}
    (tmp_path / "saved/state.json").write_text(json.dumps(state))
    assert "outside the folder" in failure(tmp_path / "saved")


@pytest.mark.parametrize("name", FORMATS)
def test_unusable_columns_are_named(tmp_path, name):
    path = save(tmp_path / name, {"note": ["hello"], "words": [["a"]], "label": [1]})
    assert "no column 'input_ids' or 'ids'; it has note, words, label" in failure(path)
    assert "'note' holds text" in failure(path, LENGTH, column="note")
    assert "'words' holds text" in failure(path, column="words")
    assert "not sequences" in failure(path, LENGTH, column="label")
    assert "no row could be checked" in failure(save(tmp_path / name, {"ids": [None, None]}))


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "data.jsonl"])
def test_a_cut_file_is_called_damaged(tmp_path, name):
    path = save(tmp_path / name, {"ids": [[row] for row in range(100)]}, 100)
    path.write_bytes(path.read_bytes()[:-40])
    assert "damaged" in failure(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"ids": [1]}\n\n{"ids": [1,\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"ids": [1]}\n[1]\n', "line 2: not a JSON object"),
        ("a.jsonl", '{"ids": null}\n', "line 1, there is no value for ids"),
        ("a.jsonl", "\n", "no rows"),
        ("a.xlsx", "PK", "format is not known"),
        ("a.parquet", "", "damaged"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("state.json", "{", "state.json is damaged"),
        ("state.json", '{"_data_files": [{"filename": "gone.arrow"}]}', "gone.arrow"),
    ],
)
def test_bad_input_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    assert message in failure(tmp_path if name == "state.json" else tmp_path / name)


def test_missing_paths_and_empty_folders(tmp_path):
    assert "does not exist" in failure(tmp_path / "gone")
    assert "holds no Parquet" in failure(tmp_path)


def test_without_pyarrow_only_json_lines_work(tmp_path):
    script = """
import sys
sys.modules["pyarrow"] = None
import pathlib
from replay.scan.criterion import Criterion
from replay.scan.files import FileScan, ScanOptions
for path in sys.argv[1:]:
    print(sum(len(found) for found in FileScan([pathlib.Path(path)], [Criterion("range", ("ids",), 9)], ScanOptions())))
"""
    paths = [save(tmp_path / name, {"ids": [[10]] * 1001}) for name in ("a.jsonl", "a.parquet")]
    done = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert done.stdout == "1001\n"
    assert "needs pyarrow" in done.stderr.splitlines()[-1]


HITS = [
    Hit(4, "=1+1", "@x", [2, 13], -100, 1, 7, None, 4),
    Hit(5, "a;=b é", None, None, -math.inf, 2),
]
ROWS = [hit.to_json() for hit in HITS]


def export(path, rows=HITS):
    with hit_writer(path) as append:
        append(rows[:1])
        append([])
        append(rows[1:])
    return path


def test_csv_keeps_text_out_of_formulas_and_numbers_as_numbers(tmp_path):
    lines = export(tmp_path / "hits.csv").read_text(encoding="utf-8").splitlines()
    assert list(csv.reader(lines)) == [
        [
            "dataset_index",
            "file",
            "split",
            "position",
            "value",
            "count",
            "line",
            "offset",
            "file_row",
            "note",
        ],
        ["4", "'=1+1", "'@x", "[2, 13]", "-100", "1", "7", "", "4", ""],
        ["5", "a;=b é", "", "", "'-inf", "2", "", "", "", ""],
    ]


def test_json_lines_and_parquet_round_trip(tmp_path):
    assert [
        json.loads(line) for line in export(tmp_path / "hits.jsonl").read_text().splitlines()
    ] == ROWS
    assert pq.read_table(export(tmp_path / "hits.parquet")).to_pylist() == [
        ROWS[0],
        {**ROWS[1], "value": -math.inf},
    ]
    assert pq.read_table(export(tmp_path / "none.parquet", [])).column_names == list(ROWS[0])


@pytest.mark.parametrize("name", ["hits.csv", "hits.jsonl", "hits.parquet"])
def test_a_failed_scan_leaves_the_older_table(tmp_path, name):
    (tmp_path / name).write_text("older")
    with pytest.raises(KeyboardInterrupt), hit_writer(tmp_path / name) as append:
        append(HITS)
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "older"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hits.xlsx", "End its name"),
        ("gone/hits.csv", "cannot write"),
        ("folder.csv", "cannot write"),
    ],
)
def test_an_unwritable_table_fails_before_the_scan(tmp_path, name, message):
    (tmp_path / "folder.csv").mkdir()
    with pytest.raises(ReplayError, match=message):
        hit_writer(tmp_path / name).__enter__()
