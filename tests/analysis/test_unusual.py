"""After a death that is no assert, the report names the batch or the rank that stands out."""

import contextlib
import importlib
import io
import json
import os
import random
import shlex
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import replay
from replay.analysis.diagnose import diagnose
from replay.launch.job import JobExit, write_ending
from replay.report.terminal import plain_text
from replay.shadow.client import ReplayClient
from replay.store.capture import open_capture
from replay.store.settings import Settings
from tests.kernels import kernel_in
from tests.models import Custom, Lookup
from tests.reports import Investigation
from tests.support import DEVICE_ENVIRONMENT, SIMGPU, picked, rows, run, script, simulated_only

NO_MEMORY = "CUDA out of memory. Tried to allocate 18.55 GiB."
TIMED_OUT = "Timed out waiting 20000ms for recv operation to complete"
PEER_GONE = "Connection closed by peer [127.0.0.1]:1"
ILLEGAL = "CUDA error: an illegal memory access was encountered"
WATCHDOG = (
    "[rank{0}]:[E101 00:00:00.0 ProcessGroupNCCL.cpp:616] [Rank {0}] Watchdog caught collective "
    "operation timeout: "
    "WorkNCCL(SeqNum=9, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for "
    "600001 milliseconds "
    "before timing out.\n"
)


class Killed(Exception):
    """Stands for a kill: the record of this exception is removed."""


@pytest.fixture
def launch(folder, monkeypatch):
    """Record each function as one rank of a job.

    They run one after the other, and end as they like.
    """

    def run_ranks(*ranks, status=1, log="", into=folder):
        monkeypatch.setenv("WORLD_SIZE", str(len(ranks)))
        for number, job in enumerate(ranks):
            monkeypatch.setenv("RANK", str(number))
            try:
                with contextlib.suppress(RuntimeError, KeyError), replay.capture(into, keep=True):
                    job()
            except Killed:
                (end,) = into.glob(f"*/rank-{number:05}-*/end.safetensors")
                end.unlink()
        write_ending(Settings(str(min(into.iterdir()))), ["job"], JobExit(status, log.encode()))

    return run_ranks


def words(report):
    return " ".join(plain_text(report.value).split())


def leads(report):
    return [(lead["rank"], lead["step"], rows(lead)) for lead in report["unusual"]]


def sequences(lengths):
    return [torch.randint(1, 50, (length,)) for length in lengths]


def padded(samples):
    return pad_sequence(samples, batch_first=True)


def until_full(loader, limit=1000, inputs=lambda batch: batch):
    def job():
        model = Lookup()
        for batch in loader:
            if model(inputs(batch)).numel() > 3 * limit:
                raise torch.cuda.OutOfMemoryError(NO_MEMORY)

    return job


def lengths_with(long, count=48):
    return [long.get(row, 10 + row % 7) for row in range(count)]


COLLATORS = {
    "padded": padded,
    "sorted by length": lambda samples: padded(sorted(samples, key=len, reverse=True)),
    "time first": pad_sequence,
    "packed": torch.cat,
    "with a start token": lambda samples: padded(
        [F.pad(sample, (1, 0), value=1) for sample in samples]
    ),
    "truncated": lambda samples: padded(samples)[:, :2048],
}


@pytest.mark.parametrize("collator", COLLATORS)
def test_the_long_sample_is_named_however_it_is_collated(launch, investigate, collator):
    launch(
        until_full(
            DataLoader(sequences(lengths_with({37: 4000})), 4, collate_fn=COLLATORS[collator])
        )
    )
    investigation = investigate()
    report = investigation.report()
    assert (
        picked(report, "verdict ended") == ("inconclusive", "out-of-memory")
        and not investigation.has_run
    )
    assert leads(report) == [(0, 9, [37])] and report["samples"] == [] and report["cause"] is None
    assert words(report).startswith("OUT OF MEMORY: ") and "This is a lead" in words(report)
    assert (
        16 < investigation.long_rows.limit < 4000
        and investigation.long_rows.tokens
        and report["scan_command"]
    )


def test_a_replay_can_still_be_asked_for(launch, investigate):
    launch(until_full(DataLoader(sequences(lengths_with({37: 4000})), 4, collate_fn=padded)))
    report = diagnose(investigate(), always_replay=True)
    assert (report.verdict, len(report.unusual)) == ("not-reproduced", 1)


def test_a_first_batch_is_compared_with_its_own_samples(launch, investigate):
    launch(until_full(DataLoader(sequences(lengths_with({5: 4000})), 8, collate_fn=padded)))
    assert leads(investigate().report()) == [(0, 0, [5])]


def test_text_that_the_loop_tokenises(launch, investigate):
    texts = ["word " * length for length in lengths_with({21: 900})]

    def tokenise(batch):
        return padded(sequences(len(text.split()) for text in batch))

    launch(until_full(DataLoader(texts, 4, collate_fn=list), inputs=tokenise))
    investigation = investigate()
    assert leads(investigation.report()) == [(0, 5, [21])] and investigation.long_rows.tokens


def test_a_batch_that_the_dataset_padded(launch, investigate):
    class Padding:
        data = sequences(lengths_with({22: 700}))

        def __len__(self):
            return len(self.data)

        def __getitems__(self, indices):
            return list(padded([self.data[index] for index in indices]))

    launch(until_full(DataLoader(Padding(), 4)))
    assert leads(investigate().report()) == [(0, 5, [22])]


def test_a_batch_that_never_reached_the_model(launch, investigate):
    def to_the_gpu(batch):
        if batch.numel() > 1000:
            raise torch.cuda.OutOfMemoryError(NO_MEMORY)
        return batch

    launch(
        until_full(
            DataLoader(sequences(lengths_with({37: 4000})), 4, collate_fn=padded), inputs=to_the_gpu
        )
    )
    report = investigate().report()
    assert leads(report) == [(0, 9, [37])] and "no model had got it yet" in words(report)


def test_one_large_image_in_a_list(launch, investigate):
    images = [
        torch.zeros(1, *((300, 400) if row == 14 else (20 + row % 3, 30))) for row in range(16)
    ]

    def job():
        model = Custom(lambda self, x: sum(image.numel() for image in x))
        for batch in DataLoader(images, 2, collate_fn=list):
            if model(batch) > 10_000:
                raise torch.cuda.OutOfMemoryError(NO_MEMORY)

    launch(job)
    report = investigate().report()
    assert leads(report) == [(0, 7, [14])] and report["scan_command"] is None
    assert "size(1) is 300" in words(report) and "size(2) is 400" in words(report)


@pytest.mark.parametrize(
    ("lengths", "said"),
    [
        ([16, 12, 15, 11, 13, 16, 12, 14], "That points away from the data"),
        ([16, 12, 15, 11, 13, 16, 12, 17], "The last is the largest"),
        ([16, 14], "too few were recorded"),
    ],
)
def test_where_no_batch_stands_out(launch, investigate, lengths, said):
    def leak():
        until_full(DataLoader(sequences(lengths)))()
        raise torch.cuda.OutOfMemoryError(NO_MEMORY)

    launch(leak)
    report = investigate().report()
    assert report["unusual"] == [] and report["scan_command"] is None
    assert "no batch stands out" in report["summary"] and said in words(report)


def steps(data, stop=None, error=None, skip=(), **options):
    """A rank that ends by ``error`` after the call on batch ``stop``, or after its loop."""

    def job():
        model = Custom(lambda self, x: x)
        for number, batch in enumerate(DataLoader(data, **options)):
            if number in skip:
                continue
            model(batch)
            if number == stop:
                break
        if error:
            raise error

    return job


def pictures(count=8, without=()):
    data = [{"ids": torch.arange(3) + row, "pixel_values": torch.rand(2)} for row in range(count)]
    for row in without:
        del data[row]["pixel_values"]
    return data


@pytest.mark.parametrize("step", [0, 5])
def test_the_rank_whose_batch_lacks_a_field_under_nccl(launch, investigate, step):
    ranks = [steps(pictures(without=[step] * (rank == 2)), step, Killed()) for rank in range(3)]
    launch(*ranks, status=-6, log="".join(map(WATCHDOG.format, range(3))))
    investigation = investigate()
    report = investigation.report()
    assert (
        report["ended"] == "timeout"
        and leads(report) == [(2, step, [step])]
        and not investigation.has_run
    )
    assert "lacks pixel_values, unlike rank 0-1" in words(
        report
    ) and "Ranks 0-2 reached batch" in words(report)


def test_only_the_sample_that_cost_the_batch_its_field(launch, investigate):
    def common_fields(samples):
        return {
            key: torch.stack([row[key] for row in samples])
            for key in set.intersection(*map(set, samples))
        }

    options = {
        "stop": 3,
        "error": RuntimeError(TIMED_OUT),
        "batch_size": 2,
        "collate_fn": common_fields,
    }
    launch(steps(pictures(), **options), steps(pictures(without=[7]), **options))
    assert leads(investigate().report()) == [(1, 3, [7])]


def test_a_difference_that_the_job_got_past_is_no_lead(launch, investigate):
    launch(
        steps(pictures(without=[2]), 6, RuntimeError(TIMED_OUT)),
        steps(pictures(without=[4, 6]), 6, Killed()),
    )
    assert investigate().report()["unusual"] == []


@pytest.mark.parametrize(("error", "ended"), [(TIMED_OUT, "timeout"), (PEER_GONE, "exception")])
def test_the_rank_that_ran_out_of_batches(launch, investigate, error, ended):
    launch(steps(pictures(6), 5, RuntimeError(error)), steps(pictures(5)))
    report = investigate().report()
    assert report["ended"] == ended and leads(report) == [(1, 4, [])]
    assert "while rank 0 went on to batch 5" in words(
        report
    ) and "Rank 1 finished after batch 4" in words(report)


@pytest.mark.parametrize("skipped", [1, 15, 19])
def test_the_rank_that_skipped_a_batch(launch, investigate, skipped):
    launch(steps(pictures(20), 19, RuntimeError(TIMED_OUT)), steps(pictures(20), skip=[skipped]))
    (lead,) = investigate().report()["unusual"]
    assert lead["rank"] == 1 and "never gave" in lead["what"] and rows(lead) == [skipped]


def test_a_skipped_sample_is_not_named_where_batches_cannot_be_told_apart(launch, investigate):
    alike = pictures(1) * 20
    launch(steps(alike, 19, RuntimeError(TIMED_OUT)), steps(alike, skip=[15]))
    (lead,) = investigate().report()["unusual"]
    assert lead["rank"] == 1 and "never gave" in lead["what"] and lead["samples"] == []


def epochs(count, size, stop, error, no_backward=()):
    """A rank that trains until it ends by ``error``: in step ``stop``, or at its loader's first end
    after it.
    """

    def job():
        model, step = Lookup(), 0
        for _ in range(count):
            for ids in DataLoader(torch.randint(50, (size, 6))):
                loss = model(ids).sum()
                if step == stop:
                    raise error
                if step not in no_backward:
                    loss.backward()
                step += 1
        raise error

    return job


def test_a_loader_that_ended_early_on_a_rank_that_left_no_word(launch, investigate):
    launch(epochs(1, 6, 5, RuntimeError(TIMED_OUT)), epochs(1, 5, None, Killed()))
    report = investigate().report()
    assert leads(report) == [(1, 4, [])] and "its loader ended" in words(report)


def test_a_rank_that_stalls_between_epochs_is_no_lead(launch, investigate):
    launch(epochs(2, 5, 5, RuntimeError(TIMED_OUT)), epochs(1, 5, None, Killed()))
    report = investigate().report()
    assert report[
        "unusual"
    ] == [] and "Rank 1 reached batch 4 (train), the last of its loader" in words(report)


@pytest.mark.parametrize(("step", "lead"), [(16, (1, 16, [16])), (2, (1, 19, [])), (19, None)])
def test_the_rank_that_left_out_a_backward_pass(launch, investigate, step, lead):
    waits = RuntimeError(TIMED_OUT)
    launch(epochs(1, 20, 19, waits), epochs(1, 20, None, waits, no_backward=[step]))
    report = investigate().report()
    assert leads(report) == ([lead] if lead else []) and "Rank 1 reached batch 19" in words(report)


def test_a_rank_that_left_no_word_may_have_asserted(launch, investigate):
    def bad_token():
        with contextlib.suppress(IndexError):
            Lookup()(torch.tensor([[50]]))
        raise Killed

    launch(steps(pictures(), 0, RuntimeError(TIMED_OUT)), bad_token)
    report = investigate().report()
    assert (
        picked(report, "verdict ended unusual") == ("reproduced", "timeout", [])
        and report["fault"]["rank"] == 1
    )


LENGTHS = [
    lambda draw: draw.randint(5, 120),
    lambda draw: 1 + int(draw.lognormvariate(3, 1)),
    lambda draw: 1 + int(draw.expovariate(1 / 30)),
    lambda draw: int(8 * draw.paretovariate(2)),
    lambda draw: 8 * (1 + int(draw.lognormvariate(1, 0.6))),
]


def test_healthy_jobs_that_are_killed_or_time_out_list_nothing(launch, investigate, tmp_path):
    draw = random.Random(0)
    listed = []
    for number in range(100):
        length, size, stop = draw.choice(LENGTHS), draw.choice([1, 2, 8]), draw.randrange(12)
        times_out = draw.random() < 0.5
        ranks = []
        for rank in range(2 if times_out else draw.choice([1, 2])):
            data = sequences(length(draw) for _ in range(size * 13))
            waits = times_out and (rank == 0 or draw.random() < 0.5)
            error = RuntimeError(TIMED_OUT) if waits else Killed()
            ranks.append(
                steps(data, stop + draw.randrange(2), error, batch_size=size, collate_fn=padded)
            )
        launch(*ranks, status=1 if times_out else -9, into=tmp_path / str(number))
        investigation = investigate(tmp_path / str(number))
        assert investigation.ending.kind == ("timeout" if times_out else "signal")
        listed.append(investigation.comparison.leads)
        assert not investigation.own_errors, investigation.own_errors[0]
    assert sum(map(bool, listed)) <= 5, list(filter(None, listed))


class Speech(nn.Module):
    def __init__(self, flat):
        super().__init__()
        self.head, self.flat = nn.Linear(2, 10), flat

    def forward(self, audio, text=None):
        scores = self.head(audio).log_softmax(-1).transpose(0, 1)
        return scores if text is None else self.loss(scores, text)

    def loss(self, scores, text):
        targets = text[:, :4].reshape(-1) if self.flat else text
        return F.ctc_loss(scores, targets, [12] * len(text), [4] * len(text))


def transcribe(inside, flat=False, dies_at=3, error=ILLEGAL):
    text = F.pad(
        torch.randint(1, 10, (24, 4), generator=torch.Generator().manual_seed(0)),
        (0, 1),
        value=-100,
    )
    text[13, 2] = 10

    def job():
        model = Speech(flat)
        for step, (audio, targets) in enumerate(
            DataLoader(list(zip(torch.zeros(24, 12, 2), text)), 4)
        ):
            model(audio, targets) if inside else model.loss(model(audio), targets)
            if step == dies_at:
                raise RuntimeError(error)

    return job


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_a_ctc_target_is_the_fault_after_an_illegal_access(launch, investigate, inside, flat):
    launch(transcribe(inside, flat))
    report = investigate().report()
    assert picked(report, "verdict ended warnings") == ("reproduced", "illegal-access", [])
    assert picked(report["fault"], "step op value bound") == (3, "ctc_loss", 10, 10) and rows(
        report
    ) == [13]
    assert "labels - 1" not in words(report)  # class 0 is the blank


def test_a_ctc_target_in_the_model_can_be_checked_and_debugged(launch, folder, monkeypatch, capsys):
    launch(transcribe(inside=True))
    crash = replay.load(folder)
    assert crash.check(model=Speech(flat=False)).passed is False
    monkeypatch.setattr("sys.stdin", io.StringIO("p operand.max().item()\nq\n"))
    crash.debug()
    assert "(Pdb) 10" in capsys.readouterr().out


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("ending", [{"dies_at": 5}, {"error": "the disk is full"}])
def test_it_stays_a_warning_where_the_job_lived_through_it(launch, investigate, inside, ending):
    launch(transcribe(inside, **ending))
    report = investigate().report()
    assert report["verdict"] != "reproduced" and "ctc_loss" in report["warnings"][0]


def test_offsets_past_their_tensor_are_a_suspect(launch, investigate):
    data = [
        {"ids": ids, "stated": len(ids) + 9 * (row == 13)}
        for row, ids in enumerate(sequences(lengths_with({})))
    ]

    def pack(samples):
        bounds = torch.tensor([0, *(sample["stated"] for sample in samples)]).cumsum(0)
        return {"ids": torch.cat([sample["ids"] for sample in samples]), "bounds": bounds}

    launch(steps(data, 3, RuntimeError(ILLEGAL), batch_size=4, collate_fn=pack))
    report = investigate().report()
    (suspect,) = report["suspects"]
    assert picked(report, "verdict ended") == ("inconclusive", "illegal-access")
    assert (
        suspect["value"] - suspect["bound"] == 9
        and "x.bounds ends at" in suspect["why"]
        and rows(suspect) == [13]
    )


def test_a_stray_value_is_a_lead_after_an_illegal_access(launch, investigate):
    data = torch.randint(0, 50, (24, 6))
    data[22, 1] = 70_000
    launch(steps(data, 5, RuntimeError(ILLEGAL), batch_size=4))
    report = investigate().report()
    assert leads(report) == [(0, 5, [22])] and "reaches 70,000" in words(report)


OUT_OF_MEMORY_JOB = """
import datasets, torch
from torch.nn.utils.rnn import pad_sequence

data = datasets.load_dataset("json", data_files="train.jsonl", split="train", cache_dir="cache").shuffle(seed=3)
model = torch.nn.Embedding(64, 8).cuda()
collate = lambda rows: {"input_ids": pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)}
for batch in torch.utils.data.DataLoader(data, 4, collate_fn=collate):
    if model(batch["input_ids"].cuda()).numel() > 50_000:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 18.55 GiB.")
"""


def test_the_log_ends_with_the_line_in_the_file_and_a_scan_that_lists_its_like(tmp_path):
    lengths = lengths_with({45: 4000, 70: 4100}, count=80)
    (tmp_path / "train.jsonl").write_text(
        "".join(json.dumps({"input_ids": [7] * n}) + "\n" for n in lengths)
    )
    job = [sys.executable, SIMGPU, script(tmp_path, OUT_OF_MEMORY_JOB)]
    done = run(["replay", "capture", *job], tmp_path, DEVICE_ENVIRONMENT)
    report = done.stderr.partition("OUT OF MEMORY: ")[2]
    assert done.returncode == 1 and (
        "line 46 of train.jsonl" in report or "line 71 of train.jsonl" in report
    )
    found = run([*shlex.split(report.splitlines()[-1]), "--json"], tmp_path)
    assert [sample["line"] for sample in json.loads(found.stdout)["samples"]] == [46, 71], (
        found.stderr
    )


CTC_JOB = """
import torch
targets = torch.randint(1, 10, (24, 5))
targets[13, 2] = 10
model = torch.nn.Linear(8, 10).cuda()
for audio, text in torch.utils.data.DataLoader(list(zip(torch.randn(24, 20, 8), targets)), 4):
    scores = model(audio.cuda()).log_softmax(-1).transpose(0, 1)
    torch.nn.functional.ctc_loss(scores, text.cuda(), [20] * 4, [5] * 4).backward()
torch.cuda.synchronize()
"""


@simulated_only  # a real GPU may read a stray target and go on
@pytest.mark.parametrize("flags", [[], ["--no-sync"]])
def test_a_ctc_target_on_the_device(tmp_path, investigate, flags):
    job = [sys.executable, SIMGPU, script(tmp_path, CTC_JOB)]
    run(["replay", "capture", "--no-diagnose", *flags, *job], tmp_path, DEVICE_ENVIRONMENT)
    report = investigate().report()
    assert picked(report, "verdict ended") == ("reproduced", "illegal-access") and rows(report) == [
        13
    ]


@pytest.mark.slow
def test_a_cell_that_runs_out_of_memory_shows_the_report(tmp_path):
    loop = """
model = torch.nn.Embedding(9, 2)
for ids in torch.utils.data.DataLoader([torch.ones(n).long() for n in (5, 6, 5, 7, 900)]):
    if model(ids).numel() > 1000:
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
"""
    with kernel_in(tmp_path) as kernel:
        kernel.run("import torch\n%load_ext replay\n%replay on")
        shown = kernel.run(loop, fails=True).text
    assert "OUT OF MEMORY" in shown and "dataset row 4" in shown and "CUDA context" not in shown


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """An installed library of custom ops, which the replay imports as the job did."""
    site = tmp_path / "site-packages"
    site.mkdir()
    source = """
        import torch

        @torch.library.custom_op("fused_kernels::pool", mutates_args=())
        def pool(values: torch.Tensor, cu_seqlens: torch.Tensor) -> torch.Tensor:
            return torch.zeros(1)

        pool.register_fake(lambda values, cu_seqlens: values.new_empty(1))

        def launch(values, cu_seqlens):
            return pool(values, cu_seqlens)
    """
    script(site, source, "fused_kernels.py")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    with contextlib.closing(ReplayClient()) as client:
        yield importlib.import_module("fused_kernels"), client


def suspects_of(folder, client, body, batches):
    model = Custom(body)
    with pytest.raises(RuntimeError, match=ILLEGAL), replay.capture(folder):
        for batch in DataLoader(batches, None):
            model(batch)
        raise RuntimeError(ILLEGAL)
    return Investigation(open_capture([folder]), client=client).report()["suspects"]


def test_what_a_custom_kernel_is_given(folder, kernels):
    library, client = kernels

    def wide(self, x):
        return library.launch(self.table(x)[:, :1].expand(-1, 2**22), x.new_tensor([0, len(x)]))

    def with_lengths(*lengths):
        return suspects_of(folder, client, wide, [torch.ones(length).long() for length in lengths])

    (suspect,) = with_lengths(9, 8, 9, 600)
    assert picked(suspect, "op bound") == ("fused_kernels::pool", 2**31) and rows(suspect) == [3]
    assert with_lengths(9, 8, 9, 500) == [] and with_lengths(9, 700, 9, 600) == []

    def packed(self, x):
        return library.launch(self.table(x["ids"]), F.pad(x["lengths"].cumsum(0), (1, 0)))

    for earlier in (0, 3):
        batches = [
            {"ids": torch.ones(8).long(), "lengths": torch.tensor([5, last])}
            for last in [3] * earlier + [6]
        ]
        (suspect,) = suspects_of(folder, client, packed, batches)
        assert picked(suspect, "op step value bound") == ("fused_kernels::pool", earlier, 11, 8)


DDP_JOB = """
import datetime, torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=15))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(50, 4))
rows = [torch.randint(50, (0 if row == 9 else 6,)) for row in range(40)]
for ids in torch.utils.data.DataLoader(rows, sampler=torch.utils.data.DistributedSampler(rows, shuffle=False)):
    if ids.numel():
        model(ids).sum().backward()
dist.barrier()
"""


@pytest.mark.slow
def test_a_ddp_rank_that_skips_an_empty_sample(tmp_path):
    torchrun = ["torchrun", "--standalone", "--nproc_per_node=2", script(tmp_path, DDP_JOB)]
    report = run(["replay", "capture", *torchrun], tmp_path).stderr.partition("TIMED OUT: ")[2]
    assert (
        "of rank 1 stands out" in report
        and "dataset row 9 " in report
        and "waited in backward" in report
    ), report
