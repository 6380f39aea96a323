"""Real trainers and launchers."""

import json
import shutil
from pathlib import Path

import pytest

from tests.preflight.preflighting import open_questions, preflight, rows
from tests.support import DEVICE_ENVIRONMENT, DEVICE_RUNNER, JOBS, free_port, picked, run, script

pytestmark = pytest.mark.slow
CASES = Path(__file__).with_name("cases")
TORCHRUN = ["torchrun", "--standalone", "--nproc_per_node=2"]


@pytest.mark.parametrize("name", sorted(path.name for path in CASES.iterdir()))
def test_cases(name, tmp_path):
    shutil.copytree(CASES / name, tmp_path, dirs_exist_ok=True)
    case = json.loads((tmp_path / "case.json").read_text())
    expected, report = case["expect"], preflight(case["launch"], tmp_path)
    first = report["first"]
    assert rows(report) == expected.pop("all_rows") and first["cause"]["id"] == expected.pop(
        "cause"
    )
    named = [sample["dataset_index"] for sample in first["samples"]]
    assert named == expected.pop("rows", named) and first["fault"].items() >= expected.items()
    assert preflight([*case["launch"], "--fixed"], tmp_path)["verdict"] == "clean"


TRAINER = """
    import datasets, json, torch
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    def split(name, size, bad):
        with open(name, "w") as file:
            for row in range(size):
                print(json.dumps({"input_ids": [60 if row == bad else 5] * 6, "labels": 1}), file=file)
        return datasets.load_dataset("json", data_files=name, split="train", cache_dir="cache")

    class InOrder(Trainer):
        def _get_train_sampler(self, *args):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    config = BertConfig(vocab_size=60, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    args = TrainingArguments(
        "out", per_device_train_batch_size=4, per_device_eval_batch_size=4, gradient_accumulation_steps=2,
        max_steps=100, eval_strategy="steps", eval_steps=20, save_steps=50, use_cpu=True, report_to="none",
    )
    train = split("train.jsonl", 2000, bad=500).map(lambda row, n: {"labels": 7 if n > 800 else 1}, with_indices=True)
    trainer = InOrder(BertForSequenceClassification(config), args, None, train, split("eval.jsonl", 40, bad=None))
    trainer.train()
    trainer.save_model("final")
"""


def test_trainer_steps_are_counted_as_the_job_would(tmp_path):
    report = preflight(["python", script(tmp_path, TRAINER)], tmp_path)
    assert rows(report) == [500]  # the bad labels lie past max_steps
    assert picked(report["samples"][0], "file line") == ("train.jsonl", 501)
    assert picked(report["first"]["fault"], "step global_step") == (
        125 + 3 * 10,
        63,
    )  # after three evaluations
    assert [picked(count, "phase batches") for count in report["loaders"]] == [
        ("train", 200),
        ("eval", 10),
    ]
    assert [count["ran"] for count in report["loaders"]] == [3, 0]
    assert not list(tmp_path.glob("out/*")) and not (tmp_path / "final").exists()


LIGHTNING = """
    import lightning, torch
    from torch.utils.data import DataLoader, TensorDataset

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(2, 3)

        def training_step(self, batch, number):
            assert self.global_step < 8
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, number):
            self.log("loss", self.training_step(batch, number))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def loader(size, bad):
        return DataLoader(TensorDataset(torch.ones(size, 2), torch.arange(size).eq(bad) * 3), 4)

    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=20, check_val_every_n_epoch=5, logger=False)
    trainer.fit(Classifier(), loader(800, bad=-1), loader(200, bad=171))
"""


def test_lightning_validates_without_waiting_for_its_epoch(tmp_path):
    report = preflight(
        ["python", script(tmp_path, LIGHTNING)], tmp_path, env={"MASTER_PORT": str(free_port())}
    )
    assert rows(report) == [171] and picked(report["first"]["fault"], "rank phase op") == (
        1,
        "eval",
        "nll_loss",
    )
    assert [picked(count, "phase samples complete") for count in report["loaders"]] == [
        ("train", 800, True),
        ("eval", 200, True),
    ]
    assert not list(tmp_path.rglob("*.ckpt")) and open_questions(report) == []


JOB = JOBS / "parallel.py"
LAUNCHES = {
    "fsdp2": lambda port: [*TORCHRUN, JOB, "fsdp2", "--long"],
    "fsdp1": lambda port: [*TORCHRUN, JOB, "fsdp1", "--long"],
    "zero3": lambda port: [
        *("deepspeed", "--num_gpus=2", "--master_addr=127.0.0.1", f"--master_port={port}"),
        *(JOB, "zero3", "--long"),
    ],
    "accelerate": lambda port: [
        *(
            "accelerate",
            "launch",
            "--multi_gpu",
            "--num_processes=2",
            f"--main_process_port={port}",
        ),
        *(JOB, "ddp", "--long"),
    ],
    "spawn": lambda port: ["python", JOB, "ddp", "--spawn", "--long"],
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_launchers(name, tmp_path):
    port = free_port()
    report = preflight(LAUNCHES[name](port), tmp_path, env={"SPAWN_PORT": str(port)})
    assert picked(report["first"]["fault"], "rank step module value") == (1, 2, "embed", 51)
    assert (rows(report), open_questions(report)) == ([21, 398], [])
    assert picked(report["loaders"][0], "samples complete") == (400, True)


STREAM = """
    import datetime, time, torch
    from accelerate import Accelerator, InitProcessGroupKwargs

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for number in range(400):
                time.sleep(0.05 * (number > 100))  # rank 0 reads for longer than a collective may take
                yield {"ids": torch.tensor([1, 50 if number == 301 else 2])}

    patience = InitProcessGroupKwargs(backend="gloo", timeout=datetime.timedelta(seconds=12))
    accelerator = Accelerator(cpu=True, kwargs_handlers=[patience])
    model, loader = accelerator.prepare(torch.nn.Embedding(50, 2), torch.utils.data.DataLoader(Stream(), 4))
    for batch in loader:
        accelerator.backward(model(batch["ids"]).sum())
"""


def test_a_stream_that_rank_0_dispatches(tmp_path):
    report = preflight([*TORCHRUN, script(tmp_path, STREAM)], tmp_path)
    assert [picked(sample, "stream_position rank step") for sample in report["samples"]] == [
        (301, 1, 37)
    ]
    assert picked(report["first"]["fault"], "rank step") == (1, 37) and open_questions(report) == []
    assert picked(report["loaders"][0], "batches ran complete") == (100, 6, True)


GRPO = """
    import datasets, trl
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = ["<unk>", "<pad>", "</s>", *(f"w{n}" for n in range(61))]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>", padding_side="left")
    tokenizer.add_tokens(["<tool>"])
    prompts = [f"w{n} " * (1 + n % 3) + "<tool>" * (n in (20, 41, 59)) for n in range(60)]
    config = LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    args = trl.GRPOConfig(
        "out", per_device_train_batch_size=4, num_generations=2, max_completion_length=3, num_train_epochs=1,
        shuffle_dataset=False, use_cpu=True, bf16=False, report_to="none",
    )

    def reward(completions, **_):
        print("rewarded")
        return [float(len(text)) for text in completions]

    data = datasets.Dataset.from_dict({"prompt": prompts})
    trl.GRPOTrainer(LlamaForCausalLM(config), reward, args, data, processing_class=tokenizer).train()
"""


def test_grpo_stops_and_lists_every_bad_prompt(tmp_path):
    report = preflight(["python", script(tmp_path, GRPO)], tmp_path)
    assert (report["verdict"], rows(report)) == ("will-assert", [20, 41, 59])
    assert report["loaders"][0]["ran"] == report["output"].count("rewarded") == 3


# Each resumes from a checkpoint if there is one, saves as it goes, and ends by printing its weights
# and results.
PRELUDE = """
    import glob, hashlib, os, torch
    from torch.utils.data import DataLoader, TensorDataset

    torch.manual_seed(0)
    ids, labels = torch.randint(50, (96, 4)), torch.randint(2, (96,))

    def show(model, results):
        weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
        print("RESULT", hashlib.sha256(weights).hexdigest(), results)
"""
WHOLE_JOBS = {
    "trainer": """
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    data = [{"input_ids": row, "labels": label} for row, label in zip(ids, labels)]
    config = BertConfig(vocab_size=50, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    args = TrainingArguments("out", eval_strategy="epoch", save_steps=2, use_cpu=True, num_train_epochs=2, report_to=[])
    trainer = Trainer(BertForSequenceClassification(config), args, train_dataset=data, eval_dataset=data[:16])
    trainer.train(resume_from_checkpoint=bool(glob.glob("out/checkpoint-*")))
    show(trainer.model, (trainer.state.global_step, trainer.evaluate()["eval_loss"]))
    """,
    "lightning": """
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.EmbeddingBag(50, 2)

        def training_step(self, batch, number):
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, number):
            self.log("loss", self.training_step(batch, number))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    data, model = TensorDataset(ids, labels), Classifier()
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, logger=False)
    last = max(glob.glob("checkpoints/*.ckpt"), default=None)
    trainer.fit(model, DataLoader(data, 8, shuffle=True), DataLoader(data, 16), ckpt_path=last)
    show(model, (trainer.global_step, trainer.callback_metrics))
    """,
    "deepspeed": """
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, nothing to compile
    deepspeed.init_distributed("gloo")
    model = torch.nn.EmbeddingBag(50, 2)
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2, "reduce_bucket_size": 1e4}}
    engine, _, loader, _ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config,
        training_data=TensorDataset(ids, labels),
    )
    done = engine.load_checkpoint("out")[1]["epoch"] if os.path.exists("out/latest") else 0
    for epoch in range(done, 2):
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(engine(batch[0]), batch[1])
            engine.backward(loss)
            engine.step()
        engine.save_checkpoint("out", client_state={"epoch": epoch + 1})
    if engine.global_rank == 0:
        show(model, (engine.global_steps, loss.item()))
    """,
}


@pytest.mark.parametrize("name", WHOLE_JOBS)
def test_a_run_after_its_preflight_gives_what_it_gives_alone(name, tmp_path):
    def command():
        ranks = [
            "deepspeed",
            "--num_gpus=2",
            "--master_addr=127.0.0.1",
            f"--master_port={free_port()}",
        ]
        return [*(ranks if name == "deepspeed" else ["python"]), "train.py"]

    results = []
    for folder in (tmp_path / "alone", tmp_path / "after"):
        folder.mkdir()
        script(folder, PRELUDE + WHOLE_JOBS[name])
        if folder.name == "after":
            report = preflight(command(), folder)
            assert report["verdict"] == "clean", report["summary"]
            assert [count["phase"] for count in report["loaders"]] == ["train", "eval"][
                : 1 + (name != "deepspeed")
            ]
        done = run(command(), folder)
        assert done.returncode == 0, done.stderr
        results.append(done.stdout.split("RESULT")[1].splitlines()[0])
    assert results[0] == results[1]


ACCELERATE = """
    import sys, torch
    from accelerate import Accelerator

    rows = [torch.ones(40 if number == 90 else 5).long() for number in range(200)]
    rows[90][30] = rows[150][2] = 50

    class Stream(torch.utils.data.IterableDataset):
        __iter__ = lambda self: iter(row[:8] for row in rows)

    data = Stream() if sys.argv[1] == "stream" else rows
    loader = torch.utils.data.DataLoader(data, 4, collate_fn=lambda some: torch.nn.utils.rnn.pad_sequence(some, True))
    accelerator = Accelerator()
    model, loader = accelerator.prepare(torch.nn.Embedding(50, 2), loader)
    for ids in loader:
        if ids.shape[1] > 8:
            ids = ids[:, :8]
        accelerator.backward(model(ids).sum())
"""


@pytest.mark.gpu
@pytest.mark.parametrize("data", ["stream", "rows"])
def test_batches_that_accelerate_moves_to_the_device(data, tmp_path):
    command = ["python", *DEVICE_RUNNER, script(tmp_path, ACCELERATE), data]
    report = preflight(command, tmp_path, env=DEVICE_ENVIRONMENT)
    named = [sample["dataset_index"] or sample["stream_position"] for sample in report["samples"]]
    assert (report["verdict"], named, open_questions(report)) == ("will-assert", [150], [])
