"""Files as people have them: each gives the right rows and lines, or says what was not checked."""

import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from xopen import xopen

from replay.scan.criterion import Criterion
from replay.scan.formats import json_document
from tests.scan.scanning import VOCAB, failure, hits, totals, write

PLACE = ("dataset_index", "line", "value")
LABELS = Criterion("range", ("label",), high=2, ignore=-100)
TOKENS = Criterion("range", ("input_ids",), high=511)
FRAME = pd.DataFrame({"note": ['a, "b"\nc', "d", "e"], "ids": [[1, 2], [3, 10], [11]]})


def gaps(path, criterion=VOCAB, **options):
    return [
        (gap.what, gap.count, gap.first[0].line) for gap in totals(path, criterion, **options).gaps
    ]


@pytest.mark.parametrize(
    ("name", "options", "lines"),
    [
        ("a.csv", {}, (4, 5)),
        ("a.tsv", {"sep": "\t", "index": False}, (4, 5)),
        ("a.csv", {"sep": ";", "encoding": "utf-8-sig", "lineterminator": "\r\n"}, (4, 5)),
        ("a.csv", {"sep": "\t", "encoding": "utf-16", "quoting": 1}, (4, 5)),
        ("a.csv.gz", {}, (4, 5)),
    ],
)
@pytest.mark.parametrize(
    "cell", [list, np.array, lambda ids: " ".join(map(str, ids)), lambda ids: f"tensor({ids})"]
)
def test_tables_as_pandas_saves_them(tmp_path, name, options, lines, cell):
    FRAME.assign(ids=FRAME.ids.map(cell)).to_csv(tmp_path / name, **options)
    assert hits(tmp_path / name, keys=(*PLACE, "position")) == [
        (1, lines[0], 10, [1]),
        (2, lines[1], 11, [0]),
    ]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("Export of 2024\n\nname,label\na,1\n\nb,3\n", 6),
        ("sep=;\n Label ;name;\n1;a;\n3.0;b;\n", 4),
        ('name, label\n"a, b", 1\nc, 3', 3),
        ("label\n1\n\N{FULLWIDTH DIGIT THREE}\n", 3),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, content, line):
    path = write(tmp_path / "a.csv", content)
    assert (hits(path, LABELS, PLACE), gaps(path, LABELS)) == ([(1, line, 3)], [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("n;input_ids\n0;5\n1;49,152\n", "line 3: '49,152' can be read in two ways"),
        ("n;input_ids\n0;5\n1;49.152\n", "line 3: '49.152' can be read in two ways"),
        ('n,input_ids\n0,5\n"1,6\n2,7\n', "line 3: a quote opens"),
        ("input_ids,input_ids\n1,600\n", "two columns are named"),
        ("n,input_ids\n", "no rows"),
        ('n,input_ids\n0,"[1, 600, 3"\n', "line 2, in input_ids, the list is cut short"),
        ("n,kind\n0,text\n1,image\n", "it has n, kind"),
    ],
)
def test_a_table_that_is_ambiguous_is_refused_by_line(tmp_path, content, message):
    assert message in failure(write(tmp_path / "a.csv", content), TOKENS)


def test_cells_that_cannot_be_read_are_named_and_not_counted(tmp_path):
    shortened = str(np.arange(2000))
    path = write(
        tmp_path / "a.csv",
        f'n,ids\n0,[1]\n1,#N/A\n2,\n3,{shortened}\n4,[1],x\n5,"[1, 10]"\n6,"[1, 2"\n7,[2]',
    )
    assert hits(path, keys=PLACE) == [(5, 7, 10)]
    assert (totals(path).rows, gaps(path)) == (3, [("row", 1, line) for line in (3, 4, 5, 6, 8)])


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
@pytest.mark.parametrize("indent", [None, 1])
def test_json_as_pandas_saves_it(tmp_path, orient, indent):
    FRAME.to_json(tmp_path / "a.json", orient=orient, indent=indent)
    assert hits(tmp_path / "a.json") == [(1, [1], 10, 1), (2, [0], 11, 1)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('[\n {"ids": [1]},\n\n {"ids":\n [12345]},\n]', [(1, 4, 12345)]),
        ('{"ids": [\n[1],\n[10]\n], "name": "x"}', [(1, 3, 10)]),
        ('{"ids": [1, 10, 3]}', [(0, 1, 10)]),
        ('{\n"ids": [1]\n}\n{\n"ids": [10]\n}\n', [(1, 4, 10)]),
        ('{"train": [{"ids": [1]}, {"ids": [10]}]}', [(1, 1, 10)]),
        ("[[1], [10]]", [(1, 1, 10)]),
        ("[1, 2]\n[10]\n", [(1, 2, 10)]),
        ('{"ids": "[1]"}\n{"ids": ["1", "10"]}\n', [(1, 2, 10)]),
    ],
)
@pytest.mark.parametrize("buffer", [3, 1000])
def test_json_documents_give_each_row_its_line(tmp_path, monkeypatch, content, expected, buffer):
    monkeypatch.setattr(json_document, "_READ_CHARACTERS", buffer)
    assert hits(write(tmp_path / "a.json", content), keys=PLACE) == expected


def test_a_flat_list_is_a_column_of_labels(tmp_path):
    assert hits(write(tmp_path / "a.json", '{"label": [0, 3, 1]}'), LABELS) == [(1, None, 3, 1)]


def test_broken_and_oversized_documents_are_refused(tmp_path, monkeypatch):
    assert "line 3: not valid JSON" in failure(
        write(tmp_path / "a.json", '[\n{"ids": [1]},\n{"ids": [1,]}\n]')
    )
    assert "cut short" in failure(write(tmp_path / "a.json", '[{"ids": [1]}'))
    monkeypatch.setattr(json_document, "_MOST_CHARACTERS", 10)
    assert "limit" in failure(write(tmp_path / "a.json", '{"ids": [[1], [2], [3]]}'))


def test_odd_lines_deep_in_a_file_are_read_as_the_first_would_be(tmp_path):
    rows = [{"ids": [1]}] * 5000
    rows[1500], rows[2500], rows[3500], rows[4500] = (
        {"ids": [10]},
        {"ids": [10.5]},
        {"x": 1},
        {"ids": [1 << 70]},
    )
    text = "\n" + "".join(json.dumps(row) + "\n" for row in rows)
    path = write(tmp_path / "a.jsonl", text)
    assert hits(path, keys=PLACE) == [(1500, 1502, 10), (2500, 2502, 10.5), (4500, 4502, 1 << 70)]
    assert gaps(path) == [("row", 1, 3502)]
    assert "line 5002: not valid JSON" in failure(write(path, text + '{"ids": [1]} {"ids": [10]}'))


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compressed_files(tmp_path, suffix):
    with xopen(tmp_path / f"a.jsonl.{suffix}", "w") as file:
        file.write('{"ids": [1]}\n{"ids": [10]}\n')
    with xopen(tmp_path / f"b.bin.{suffix}", "wb") as file:
        file.write(np.array([1, 2, 10], np.uint16).tobytes())
    assert hits(tmp_path, keys=("line", "offset"), dtype="uint16") == [(2, None), (None, 2)]


def test_the_extremes_cover_every_offender_and_not_only_each_first(tmp_path):
    write(tmp_path / "a.jsonl", '{"ids": [10, 99, NaN]}\n{"ids": [11, -5]}')
    assert totals(tmp_path).extremes == (-5, 99)
    pd.DataFrame({"ids": [[12, 500]]}).to_parquet(tmp_path / "b.parquet")
    np.save(tmp_path / "c.npy", np.array([[13, -7, math.nan]]))
    assert totals(tmp_path).extremes == (-7, 500)


def test_rows_without_the_column_are_not_counted(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"input_ids": [1]}\n{"ids": [10]}\n{"ids": [10]}\n')
    (gap,) = totals(path).gaps
    assert (totals(path).rows, gap.count, [spot.line for spot in gap.first]) == (1, 2, [2, 3])
    assert "--column ids" in gap.reason


def test_every_file_of_a_folder_is_scanned_or_named(tmp_path):
    folder = tmp_path / "data"
    for name in ("data/a.jsonl", "data/b.json", "data/c", "data/_d.jsonl", "elsewhere/e.jsonl"):
        write(tmp_path / name, '{"ids": [10]}\n')
    write(folder / "other.jsonl", '{"x": 1}\n')
    write(folder / "run.log", "[INFO] done")
    write(folder / "README.md", "words")
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (folder / "loop").symlink_to(folder)
    (folder / "gone.jsonl").symlink_to(tmp_path / "nothing")
    names = ["a.jsonl", "b.json", "c", "linked/e.jsonl"]
    assert hits(folder, keys=("dataset_index", "file")) == [
        (n, str(folder / name)) for n, name in enumerate(names)
    ]
    named = {spot.file for gap in totals(folder).gaps for spot in gap.first}
    assert named == {
        str(folder / name) for name in ("_d.jsonl", "other.jsonl", "run.log", "gone.jsonl")
    }


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            ["train_gen-00000-of-00001", "train_sft-00000-of-00001"],
            [("train_gen", 0), ("train_sft", 0)],
        ),
        (["train_gen", "train_sft"], [("train_gen", 0), ("train_sft", 0)]),
        (["holdout-00000-of-00002", "holdout-00001-of-00002"], [("holdout", 0), ("holdout", 1)]),
        (["train_0", "train_part1"], [("train", 0), ("train", 1)]),
        (["en/train", "fr/train"], [("train", 0), ("train", 0)]),
        (["train/a/x", "train/b/x"], [("train", 0), ("train", 1)]),
    ],
)
def test_splits_are_told_apart_and_shards_are_joined(tmp_path, names, expected):
    for name in names:
        write(tmp_path / f"{name}.jsonl", '{"ids": [10]}')
    assert hits(tmp_path, keys=("split", "dataset_index")) == expected


def test_several_paths_each_have_their_own_rows_and_are_read_once(tmp_path):
    first, second = (
        write(tmp_path / name, '{"ids": [1]}\n{"ids": [10]}') for name in ("b.jsonl", "a.jsonl")
    )
    assert hits([first, second, first], keys=("file", "dataset_index")) == [
        (str(first), 1),
        (str(second), 1),
    ]


def test_a_datasets_cache_keeps_its_splits_and_mapped_copies_apart(tmp_path):
    import datasets

    files = {
        split: str(write(tmp_path / f"{split}.jsonl", '{"ids": [1]}\n{"ids": [10]}'))
        for split in ("a_b", "test")
    }
    loaded = datasets.load_dataset("json", data_files=files, cache_dir=str(tmp_path / "cache"))
    mapped = loaded["test"].shuffle(seed=0).map(lambda row: {"ids": [11]})
    found = hits(tmp_path / "cache", keys=("split", "dataset_index", "value"))
    copy = f"cache-{mapped._fingerprint}"
    assert found == [(copy, 0, 11), (copy, 1, 11), ("a_b", 1, 10), ("test", 1, 10)]
    assert not totals(tmp_path / "cache").gaps


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    arrays.arrays(
        ">i2",
        arrays.array_shapes(min_dims=2, max_dims=3, max_side=4),
        elements=st.sampled_from([-1, 7, 10]),
    ),
    st.sampled_from("CF"),
)
def test_arrays_and_plain_python_agree(tmp_path_factory, samples, order):
    folder = tmp_path_factory.mktemp("agree")
    np.save(folder / "a.npy", np.asarray(samples, order=order))
    np.savez_compressed(folder / "a.npz", other=[0], ids=samples)
    lines = write(
        folder / "a.jsonl", "\n".join(json.dumps({"ids": sample}) for sample in samples.tolist())
    )
    for criterion in (
        VOCAB,
        Criterion("length", ("ids",), 2),
        Criterion("count", ("ids",), 1, marker=7),
    ):
        assert (
            hits(folder / "a.npy", criterion)
            == hits(folder / "a.npz", criterion)
            == hits(lines, criterion)
        )
        assert totals(folder / "a.npy", criterion).extremes == totals(lines, criterion).extremes


def test_arrays_that_cannot_be_read(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1], [1, 2]], object))
    assert "pickled objects" in failure(tmp_path / "a.npy")
    np.save(tmp_path / "a.npy", np.arange(11))
    assert hits(tmp_path / "a.npy", keys=("dataset_index", "offset")) == [(10, 10)]
    whole = (tmp_path / "a.npy").read_bytes()
    for cut in (whole[:-1], whole[:20]):
        assert "damaged" in failure(write(tmp_path / "a.npy", cut))


def test_each_mask_of_a_folder_is_one_sample(tmp_path):
    clean, bad = np.ones((3, 4), np.uint8), np.ones((3, 4), np.uint8)
    bad[1:, 2] = 255
    np.save(tmp_path / "0.npy", clean)
    np.save(tmp_path / "1.npy", bad)
    indexed = Image.fromarray(bad)
    indexed.putpalette([9, 8, 7] * 256)
    indexed.save(tmp_path / "2.png")
    Image.fromarray(bad).convert("RGB").save(tmp_path / "3.png")
    indexed.convert("RGB").save(tmp_path / "4.png")
    Image.fromarray(bad).save(tmp_path / "5.jpg")
    assert hits(tmp_path, LABELS) == [(row, [1, 2], 255, 2) for row in (1, 2, 3)]
    assert (totals(tmp_path, LABELS).rows, gaps(tmp_path, LABELS)) == (4, [("file", 1, None)] * 2)
    assert hits(tmp_path / "1.npy", replace(LABELS, sample_axes=2)) == [(0, [1, 2], 255, 2)]


def flat_file(path, dtype, offender, high=511, header=b""):
    tokens = np.random.default_rng(0).integers(0, high + 1, 600_000)
    tokens[::3] = 0
    tokens[550_001] = offender
    return write(path, header + tokens.astype(dtype).tobytes())


@pytest.mark.parametrize(
    ("dtype", "high", "offender"),
    [
        ("uint16", 511, 65535),
        ("uint16", 64, 65),
        ("uint16", 50256, 50257),
        ("int16", 511, -1),
        ("int32", 511, 512),
        ("int32", 128255, -1),
        ("int64", 31999, 32000),
        ("uint8", 99, 200),
    ],
)
def test_a_flat_file_is_read_as_the_one_type_that_fits(tmp_path, dtype, high, offender):
    path, criterion = (
        flat_file(tmp_path / "a.bin", dtype, offender, high),
        replace(TOKENS, high=high, value=offender),
    )
    assert hits(path, criterion, ("dataset_index", "offset", "value")) == [
        (None, 550_001, offender)
    ]
    assert dtype in totals(path, criterion).notes[0]


def test_a_flat_file_that_leaves_its_type_open_needs_dtype(tmp_path):
    foreign = write(tmp_path / "a.bin", np.arange(1, 70001, 73, np.int32).tobytes())
    assert "--dtype" in failure(foreign, TOKENS)
    assert totals(foreign, TOKENS, dtype="int32").extremes == (512, 69935)
    assert "--dtype" in failure(
        flat_file(tmp_path / "b.bin", "int16", -100), replace(TOKENS, ignore=-100)
    )
    assert "whole number" in failure(write(tmp_path / "c.bin", bytes(7)), TOKENS, dtype="uint16")
    assert "not a type of number" in failure(foreign, TOKENS, dtype="object")


@pytest.mark.parametrize(("offender", "size"), [(600, 601), (65535, None), (65436, None)])
def test_no_table_is_to_grow_for_a_wrapped_negative(tmp_path, offender, size):
    assert (
        totals(
            flat_file(tmp_path / "a.bin", "uint16", offender), replace(TOKENS, bound=512)
        ).size_needed
        == size
    )


def test_the_header_of_a_flat_shard_is_no_offender(tmp_path):
    header = np.array([20240520, 1, 600_000, *[0] * 253], np.int32).tobytes()
    assert hits(
        flat_file(tmp_path / "a.bin", "uint16", 512, header=header), TOKENS, ("offset",)
    ) == [(550_001,)]
