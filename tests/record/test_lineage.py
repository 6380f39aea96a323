"""Each row holds its own number, so what a dataset gives is the truth that an origin is held
against.
"""

import copy
import gc
import json
import pickle
import random
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, random_split

from replay.frameworks.data import hf_rows
from replay.record.patches import Patches
from replay.record.samples.lineage import follow_datasets, origins_of
from replay.results.sample import SampleOrigin, describe_origin
from tests.support import ROOT, run, script


@pytest.fixture(scope="module", autouse=True)
def followed():
    patches = Patches()
    follow_datasets(patches)
    yield patches
    patches.undo()


@pytest.fixture(autouse=True)
def in_job_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def origins(dataset):
    return origins_of(dataset, list(range(len(dataset))), str(Path.cwd()))


def source_rows(dataset):
    return [origin.source_index for origin in origins(dataset)]


def endings(dataset):
    return {(origin.source_index, origin.trail_ends) for origin in origins(dataset)}


def numbered(rows=20):
    return TensorDataset(torch.arange(rows))


def test_subsets_splits_and_concatenations_lead_to_the_row_of_each_part():
    train, _ = random_split(
        ConcatDataset([numbered(7), Subset(numbered(), np.array([9, 3, 15]))]), [8, 2]
    )
    nested = Subset(Subset(train, torch.tensor([7, 0, 2, 5, 1])), range(1, 5))
    for dataset in (train, nested, Subset(train, list(torch.tensor([3, 1])))):
        assert source_rows(dataset) == [int(dataset[at][0]) for at in range(len(dataset))]


class Transformed(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, at):
        if torch.is_tensor(at):
            at = at.tolist()
        return self.inner[at]


class Delegating(Transformed):
    def __getitem__(self, index):
        return self.load(index)

    def load(self, position):
        return super().__getitem__(position)


class OwnSubset(Transformed):
    def __init__(self, inner):
        self.inner, self.chosen = inner, list(range(len(inner)))[::-1]

    def __getitem__(self, index):
        row = self.chosen[index]
        return self.inner[row]


class OwnSplit(Transformed):
    def __init__(self, _):
        self.inner, self.train_indices = torch.arange(30)[:, None], np.arange(30)[::-1]

    def __getitem__(self, index):
        return self.inner[int(self.train_indices[index])]


@pytest.mark.parametrize("wrapper", [Transformed, Delegating, OwnSubset, OwnSplit])
def test_wrappers_of_the_user_are_followed_by_what_their_code_looks_up(wrapper):
    dataset = wrapper(Subset(numbered(), [11, 4, 8]))
    assert source_rows(dataset) == [int(dataset[at][0]) for at in range(len(dataset))]


class Backwards(Transformed):
    def __getitem__(self, index):
        return self.inner[len(self) - 1 - index]


class Reassigning(Transformed):
    def __getitem__(self, index):
        index = (index + 1) % len(self)
        return self.inner[index]


class Unnamed(Transformed):
    def __init__(self, _):
        self.inner, self.keep = torch.arange(30), list(range(29, -1, -1))

    def __getitem__(self, index):
        return self.inner[self.keep[index]]


@pytest.mark.parametrize("wrapper", [Backwards, Reassigning, Unnamed])
def test_code_that_picks_rows_in_its_own_way_ends_the_trail(wrapper):
    assert endings(wrapper(Subset(numbered(), [11, 4, 8]))) == {(None, "custom")}


def test_no_code_of_the_dataset_runs():
    ran = []

    class Touchy(Dataset):
        def __init__(self):
            vars(self)["paths"] = ["stale.png"]

        @property
        def paths(self):
            ran.append("property")

        def __getattr__(self, name):
            ran.append(name)

        def __len__(self):
            ran.append("len")

        def __getitem__(self, index):
            ran.append("item")
            return self.paths[index], self.missing[index]

    assert origins_of(Subset(Touchy(), [0]), [0], "/") == [SampleOrigin(0, source="the Touchy")]
    assert not ran


@pytest.mark.parametrize(
    "dataset", [Subset(numbered(), [0]), Subset(numbered(), "abcdef"), Subset(None, None)]
)
def test_nonsense_gives_no_row_and_no_error(dataset):
    assert origins_of(dataset, [5], "/")[0].source_index is None
    assert origins_of(dataset, [], "/") == []


class Files(Dataset):
    def __init__(self, images, masks):
        self.images, self.masks = images, masks

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], self.masks[index]


class Samples(Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


def test_a_mask_is_named_before_its_image_and_its_folder_can_be_scanned(tmp_path):
    (tmp_path / "south").mkdir()
    pairs = Files(["a.jpg", "b.jpg"], [tmp_path / "south/0.png", tmp_path / "south/1.png"])
    origin = origins(ConcatDataset([numbered(3), pairs]))[4]
    assert origin[:5] == (1, "south/1.png", "south/1.png", None, "south")
    assert describe_origin(origin, 4).startswith(
        "south/1.png; row 1 of the Files (datasets[1] of a ConcatDataset)"
    )


@pytest.mark.parametrize(
    ("sample", "name", "data_path"),
    [
        (("cats/7.png", 3), "cats/7.png", None),
        (Path("cats/7.npy"), "cats/7.npy", "cats"),
        (("cats/7.npy", 3), "cats/7.npy", None),
        ("/elsewhere/7.wav", "/elsewhere/7.wav", None),
        ("https://user:secret@example.invalid/a/7.jpg", "7.jpg", None),
        ({"id": "q-17", "text": "private"}, "q-17", None),
        ({"user_id": 4, "text": "see notes.txt"}, None, None),
        ("My private words, which end in notes.txt", None, None),
        ([4, 5, 6], None, None),
    ],
)
def test_names_are_files_and_ids_and_never_content(sample, name, data_path):
    Path("cats").mkdir()
    (origin,) = origins(Samples([sample]))
    assert (origin.source_index, origin.name, origin.data_path) == (0, name, data_path)


def test_torchvision_folders_name_their_files():
    torchvision = pytest.importorskip("torchvision")
    for name in ("cats/a.png", "cats/b.png", "dogs/a.png"):
        Path("pets", name).parent.mkdir(parents=True, exist_ok=True)
        Path("pets", name).touch()
    origin = origins(Subset(torchvision.datasets.ImageFolder("pets"), [2]))[0]
    assert (origin.source_index, origin.name, origin.data_path) == (2, "pets/dogs/a.png", None)


@pytest.mark.slow
def test_graph_datasets_keep_their_rows_through_a_shuffle_and_a_slice():
    data = pytest.importorskip("torch_geometric.data")
    graphs = data.InMemoryDataset()
    graphs.data, graphs.slices = graphs.collate(
        [data.Data(x=torch.zeros(1, 1), y=torch.tensor([n])) for n in range(9)]
    )
    train = graphs.shuffle()[2:]
    assert source_rows(train) == [int(graph.y) for graph in train]


class ByPosition(Samples):
    def __getitem__(self, index):
        return self.samples.iloc[index, 0], self.samples.iloc[index, 1]


class ByLabel(Samples):
    def __getitem__(self, index):
        return self.samples.loc[index, "picture"], self.samples["n"][index]


@pytest.mark.parametrize("kind", [ByPosition, ByLabel])
def test_a_frame_keeps_its_rows_through_its_index(kind):
    frame = pd.DataFrame({"picture": [f"{n}.jpg" for n in range(9)], "n": range(9)})
    dataset = kind(frame.sample(frac=1, random_state=0))
    assert [(origin.name, origin.source_index) for origin in origins(dataset)] == [
        dataset[at] for at in range(9)
    ]


def test_a_named_index_holds_ids():
    frame = pd.DataFrame({"case": [70, 50], "x": [0, 0], "y": [0, 0]}).set_index("case")
    assert [origin[:2] for origin in origins(ByPosition(frame))] == [(0, "70"), (1, "50")]


def table(rows=24):
    return datasets.Dataset.from_dict(
        {"n": list(range(rows)), "id": [f"id-{n}" for n in range(rows)]}
    )


def load(name="rows.jsonl", kind="json", **options):
    return datasets.load_dataset(
        kind, data_files=name, cache_dir="cache", **{"split": "train", **options}
    )


def write_rows(name="rows.jsonl", numbers=range(24)):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps({"n": n}) + "\n" for n in numbers))


def renamed(batch):
    return {"m": [n + 0 for n in batch["n"]]}


STEPS = {
    "shuffle": lambda d: d.shuffle(seed=1),
    "split": lambda d: d.train_test_split(0.25, seed=2)["train"] if len(d) > 3 else d,
    "tail": lambda d: d.select(range(len(d) // 4, len(d))),
    "select": lambda d: d.select([len(d) - 1, *range(len(d))]),
    "filter": lambda d: d.filter(lambda _, at: at % 5 != 1, with_indices=True),
    "sort": lambda d: d.sort("n", reverse=True),
    "shard": lambda d: d.shard(2, 0, contiguous=False),
    "map": lambda d: d.map(lambda row: {"n": row["n"]}),
    "look": lambda d: d.map(lambda row: None),
    "batched": lambda d: d.map(renamed, batched=True, remove_columns=d.column_names).rename_column(
        "m", "n"
    ),
    "flatten_indices": lambda d: d.flatten_indices(),
    "format": lambda d: d.with_format("numpy").with_format(None),
    "columns": lambda d: (
        d.add_column("extra", [0] * len(d)).remove_columns("extra").select_columns("n").flatten()
    ),
    "cast": lambda d: d.cast_column("n", datasets.Value("int32")),
    "concatenate": lambda d: datasets.concatenate_datasets(
        [d.select([len(d) - 1]), d.select([]), d]
    ),
    "interleave": lambda d: datasets.interleave_datasets([d, d.shuffle(seed=3)]),
    "copy": lambda d: copy.deepcopy(datasets.DatasetDict(train=d))["train"],
}


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=5))
def test_any_chain_of_datasets_methods_keeps_rows_and_names(steps):
    dataset = table()
    for step in steps:
        dataset = STEPS[step](dataset)
    gc.collect(0)
    assert [origin[:2] for origin in origins(dataset)] == [(n, f"id-{n}") for n in dataset["n"]]


def prepared():
    dataset = load()
    for step in ("split", "batched", "filter", "tail", "map", "concatenate", "shuffle"):
        dataset = STEPS[step](dataset)
    return dataset


def test_following_changes_no_fingerprint_and_cached_results_keep_their_trail(followed):
    write_rows()
    followed.undo()
    bare = prepared()
    files = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.arrow")}
    assert endings(bare) == {(None, "untracked")}

    follow_datasets(followed)
    states = random.getstate(), pickle.dumps(np.random.get_state())
    again = prepared()
    assert [origin[:5] for origin in origins(again)] == [
        (n, None, "rows.jsonl", n + 1, "rows.jsonl") for n in bare["n"]
    ]
    assert (again._fingerprint, vars(again).keys()) == (bare._fingerprint, vars(bare).keys())
    assert {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.arrow")} == files
    assert (random.getstate(), pickle.dumps(np.random.get_state())) == states


def test_a_map_in_several_processes_keeps_its_rows():
    write_rows()
    dataset = load().shuffle(seed=0).map(renamed, batched=True, remove_columns="n", num_proc=2)
    assert source_rows(dataset) == list(dataset["m"])


def test_slices_of_a_split_and_several_files_lead_to_file_and_line():
    write_rows("data/a.jsonl", range(5))
    Path("data/b.jsonl").write_bytes(b'\r\n{"n": 5}\r\n\r\n{"n": 6}\r\n{"n": 7}')
    found = origins(load(["data/a.jsonl", "data/b.jsonl"], split="train[4:7]+train[:1]"))
    assert [(o.source_index, o.file, o.line, o.data_path) for o in found] == [
        (4, "data/a.jsonl", 5, "data"),
        (5, "data/b.jsonl", 2, "data"),
        (6, "data/b.jsonl", 4, "data"),
        (0, "data/a.jsonl", 1, "data"),
    ]
    assert describe_origin(found[3], 3) == "line 1 of data/a.jsonl"


@pytest.mark.parametrize(
    ("name", "kind", "content", "lines"),
    [
        ("a.csv", "csv", "n,t\n0,a\n\n1,b\n", [2, 4]),
        ("a.csv", "csv", 'n,t\n0,"a\nb"\n1,b\n', [None, None]),
        ("a.json", "json", '[\n{"n": 0}, {"n": 1}]', [None, None]),
        ("a.txt", "text", "\nwords\n", [1, 2]),
    ],
)
def test_a_line_is_given_only_where_it_is_certain(name, kind, content, lines):
    Path(name).write_text(content)
    assert [(o.file, o.file_row, o.line) for o in origins(load(name, kind))] == [
        (name, 0, lines[0]),
        (name, 1, lines[1]),
    ]


def test_saved_datasets_parquet_shards_and_frames_are_sources():
    table().save_to_disk("saved")
    assert origins(datasets.load_from_disk("saved").select([7, 2]))[0][:5] == (
        7,
        "id-7",
        None,
        None,
        "saved",
    )
    table(3).to_parquet("a.parquet")
    table(4).to_parquet("b.parquet")
    origin = origins(load(["a.parquet", "b.parquet"], "parquet"))[5]
    assert (origin.source_index, origin.file, origin.file_row, origin.data_path) == (
        5,
        "b.parquet",
        2,
        "b.parquet",
    )
    frame = pd.DataFrame({"n": range(9)}).sample(5, random_state=0)
    assert source_rows(datasets.Dataset.from_pandas(frame)) == frame["n"].tolist()
    assert source_rows(datasets.Dataset.from_list([{"n": 0}, {"n": 1}]).select([1, 0])) == [1, 0]


def in_pairs(batch):
    return {"block": [batch["n"][at : at + 2] for at in range(0, len(batch["n"]), 2)]}


def longest_first(values):
    return sorted(values, reverse=True)


def test_packing_ends_the_trail_and_keeps_the_path_to_scan():
    write_rows()
    packed = (
        load().map(in_pairs, batched=True, remove_columns="n").shuffle(seed=0).map(lambda row: row)
    )
    assert set(origins(packed)) == {SampleOrigin(data_path="rows.jsonl", trail_ends="packed")}
    assert "packed" in describe_origin(origins(packed)[0], 0)


def test_as_many_rows_in_another_order_end_the_trail_unless_a_column_vouches_for_them():
    rows = table().remove_columns("id")
    assert endings(rows.map(lambda batch: {"n": longest_first(batch["n"])}, batched=True)) == {
        (None, "regrouped")
    }
    assert source_rows(
        rows.map(lambda batch: {"m": longest_first(batch["n"])}, batched=True)
    ) == list(range(24))


def test_a_named_cache_file_from_other_rows_ends_the_trail():
    def mapped(seed):
        return (
            table()
            .shuffle(seed=seed)
            .map(renamed, batched=True, remove_columns=["n", "id"], cache_file_name="c/m.arrow")
        )

    assert source_rows(mapped(0)) == list(mapped(0)["m"])
    assert endings(mapped(1)) == {(None, "cached")}


def test_datasets_side_by_side_and_copies_from_other_processes_have_no_row():
    other = table().shuffle(seed=0).select_columns("n").rename_column("n", "m")
    assert endings(datasets.concatenate_datasets([table(), other], axis=1)) == {(None, "merged")}
    (origin,) = origins(pickle.loads(pickle.dumps(table().select([5]))))
    assert origin == SampleOrigin(name="id-5", trail_ends="untracked")


def test_notes_go_with_their_tables():
    gc.collect()
    before = len(hf_rows._notes)
    table().shuffle(seed=0).map(lambda row: row)
    gc.collect()
    assert len(hf_rows._notes) == before


@pytest.mark.parametrize("packing", [False, True])
def test_what_the_sft_trainer_does_to_a_dataset(packing):
    import trl
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({f"w{n}": n for n in range(40)}, unk_token="w39"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="w38", eos_token="w37")
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    # No two of these fit in one block, so packing gives as many rows, longest first.
    texts = datasets.Dataset.from_dict({"text": [f"w{n} " * (4 + n % 3) for n in range(20)]})
    options = trl.SFTConfig(
        "out", use_cpu=True, report_to="none", max_length=8, packing=packing, shuffle_dataset=True
    )
    train = texts.train_test_split(4, seed=0)["train"]
    model = LlamaForCausalLM(LlamaConfig(vocab_size=40, **sizes))
    given = (
        trl.SFTTrainer(model, options, train_dataset=train, processing_class=tokenizer)
        .get_train_dataloader()
        .dataset
    )
    assert len(given) == 16
    if packing:
        assert endings(given) == {(None, "regrouped")}
    else:
        assert source_rows(given) == [ids[0] for ids in given["input_ids"]]


def test_datasets_may_be_imported_later_and_without_torch(tmp_path):
    source = """
        import sys, types
        package = sys.modules["private"] = types.ModuleType("private")
        package.__path__ = [sys.argv[1]]
        from private.record.samples.lineage import follow_datasets, origins_of

        follow_datasets(None)
        assert "datasets" not in sys.modules
        import datasets

        rows = datasets.Dataset.from_dict({"n": [0, 1, 2]}).select([2, 0]).map(lambda row: row)
        print(origins_of(rows, [0], "/")[0].source_index, "torch" in sys.modules)
    """
    done = run([sys.executable, script(tmp_path, source), ROOT / "replay"], tmp_path)
    assert done.stdout == "2 False\n", done.stderr


def test_an_origin_that_repeats_the_dataset_row_has_no_words():
    assert describe_origin(origins(numbered())[3], 3) is None
    assert describe_origin(origins(Subset(numbered(), [7]))[0], 0).startswith(
        "row 7 of the TensorDataset"
    )
