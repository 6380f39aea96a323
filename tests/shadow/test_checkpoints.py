"""Checkpoints as their own libraries write them.

Every parameter must arrive with the live model's value.
"""

import argparse
import collections
import copy
import gzip
import json
import os
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

from benchmarks.weights_sweep import Recorded, scramble, sweep
from replay import ReplayError
from replay.shadow.checkpoint import Checkpoint
from replay.shadow.protocol import CheckpointMatch
from tests.models import Lookup, llama, token_rows
from tests.support import run, script

pytestmark = pytest.mark.filterwarnings("ignore")
PERFECT = (CheckpointMatch(True, []), [])


def recorded(model, folder):
    return Recorded(model, lambda: model(token_rows()), folder / "capture")


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    return recorded(Lookup(), tmp_path_factory.mktemp("lookup"))


def shifted(state, by=0.01):
    return {name: tensor + by for name, tensor in state.items()}


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def refusal(job, path, trusted=False):
    with pytest.raises(ReplayError) as caught:
        job.load(path, trusted)
    assert type(caught.value) is ReplayError and "\n" not in str(caught.value)
    return str(caught.value)


class Payload:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_architectures_that_transformers_renames_stacks_or_leaves_parts_out_of():
    wanted = ["llava", "marian", "mixtral", "vit"]
    assert sweep(wanted) == {model_type: [] for model_type in wanted}


WRAPPINGS = {
    "bare": lambda state: state,
    "model_state_dict": lambda state: {
        "epoch": 3,
        "model_state_dict": state,
        "loss": torch.tensor(1.0),
    },
    "any key": lambda state: {
        "run": {"net_g": state},
        "args": argparse.Namespace(lr=1),
        "rng": np.random.get_state(),
    },
    "tuple": lambda state: (state, 7),
    "ddp": lambda state: {"state_dict": prefixed("module._orig_mod.", state)},
    "inner wrappers": lambda state: {
        name.replace(".", "._checkpoint_wrapped_module."): t for name, t in state.items()
    },
    "ema first": lambda state: {"ema": shifted(state), "model": state},
    "evaluating the ema": lambda state: {"model": shifted(state), "ema": state},
    "parameters": lambda state: {name: nn.Parameter(tensor) for name, tensor in state.items()},
    "defaultdict": lambda state: collections.defaultdict(list, state),
    "views": lambda state: {name: torch.stack([t * 0, t], -1)[..., 1] for name, t in state.items()},
}
WRITERS = {
    "zip": torch.save,
    "pre-zip": lambda saved, path: torch.save(saved, path, _use_new_zipfile_serialization=False),
    "protocol 5": lambda saved, path: torch.save(saved, path, pickle_protocol=5),
    "pickle": lambda saved, path: path.write_bytes(pickle.dumps(saved)),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_torch_files(lookup, tmp_path, wrapping, writer):
    WRITERS[writer](WRAPPINGS[wrapping](lookup.model.state_dict()), tmp_path / "model_best.pth.tar")
    assert lookup.load(tmp_path / "model_best.pth.tar") == lookup.load(tmp_path) == PERFECT


def test_the_contents_decide_the_format_not_the_name(lookup, tmp_path):
    save_file(lookup.model.state_dict(), tmp_path / "weights.bin")
    torch.save(lookup.model.state_dict(), tmp_path / "weights.safetensors")
    shutil.copy(tmp_path / "weights.safetensors", tmp_path / "last")
    assert [lookup.load(path) for path in tmp_path.iterdir()] == [PERFECT] * 3


def test_of_older_checkpoints_the_nearest_is_taken_and_is_not_called_the_same(lookup, tmp_path):
    state = lookup.model.state_dict()
    for step, distance in ((5, 0.5), (10, 0.001), (15, 0.2)):
        (tmp_path / f"checkpoint-{step}").mkdir()
        save_file(shifted(state, distance), tmp_path / f"checkpoint-{step}" / "model.safetensors")
    checkpoint = Checkpoint(tmp_path, lookup.record).for_call(lookup.call)
    assert torch.equal(
        checkpoint.load_for(lookup.shadow.root.head.bias), state["head.bias"] + 0.001
    )
    assert checkpoint.compare(lookup.call) == CheckpointMatch(False, [])


@pytest.mark.parametrize("safe", [True, False])
def test_accelerate_saves_several_models_into_one_folder(tmp_path, safe):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    models = [accelerator.prepare(model) for model in (Lookup(), Lookup(), Lookup(rows=60))]
    accelerator.prepare(torch.optim.AdamW(models[0].parameters()))
    accelerator.save_state(tmp_path / "state", safe_serialization=safe)
    for number, model in enumerate(models):
        assert recorded(model, tmp_path / str(number)).load(tmp_path / "state") == PERFECT


def test_lightning(tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, net, settings):
            super().__init__()
            self.save_hyperparameters()
            self.net = net

        def forward(self, ids):
            return self.net(ids)

    task = Task(Lookup(), argparse.Namespace(path=tmp_path))
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(task)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert (
        recorded(copy.deepcopy(task.net), tmp_path / "inner").load(tmp_path / "last.ckpt")
        == PERFECT
    )
    assert recorded(task, tmp_path / "outer").load(tmp_path / "last.ckpt") == PERFECT


def test_a_checkpoint_of_one_part_goes_to_that_part(tmp_path):
    class Distilling(nn.Module):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = (
                llama("MixtralForCausalLM"),
                scramble(llama("MixtralForCausalLM")),
            )
            self.teacher.requires_grad_(False)

        def forward(self, ids):
            return self.student(ids), self.teacher(ids)

    model = Distilling()
    job = recorded(model, tmp_path)
    for saved, other in (("student", "teacher"), ("teacher", "student")):
        getattr(model, saved).save_pretrained(tmp_path / saved)
        match, wrong = job.load(tmp_path / saved)
        assert (
            match.missing
            == wrong
            == [name for name, _ in model.named_parameters() if name.startswith(other)]
        )


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_shards_come_from_the_index(lookup, tmp_path, suffix):
    from huggingface_hub import save_torch_state_dict

    state = lookup.model.state_dict()
    save_torch_state_dict(
        dict(state), tmp_path, max_shard_size=60, safe_serialization=suffix == "safetensors"
    )
    (index,) = tmp_path.glob("*.index.json")
    first, *_, last = sorted(tmp_path.glob(f"*.{suffix}"))
    (tmp_path / f"model-00009-of-00009.{suffix}").write_bytes(
        first.read_bytes()[:50]
    )  # left by an earlier save
    assert [lookup.load(path) for path in (tmp_path, index, first)] == [PERFECT] * 3

    (tmp_path / f"model-00009-of-00009.{suffix}").unlink()
    listing = index.read_text()
    index.unlink()
    assert lookup.load(tmp_path) == PERFECT
    index.write_text(listing.replace(last.name, f"../{last.name}"))
    assert "outside its folder" in refusal(lookup, tmp_path)
    index.write_text(listing)
    last.unlink()
    assert f"names {last.name}, which is missing" in refusal(lookup, tmp_path)


ADAPTERS = {
    "lora": lambda peft: peft.LoraConfig(
        target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"]
    ),
    "dora": lambda peft: peft.LoraConfig(
        target_modules=["q_proj"], use_dora=True, trainable_token_indices=[1]
    ),
    "ia3": lambda peft: peft.IA3Config(task_type="CAUSAL_LM"),
    "prompt": lambda peft: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def with_adapter(folder, kind, cls="LlamaForCausalLM", name="default"):
    import peft

    base = scramble(llama(cls))
    base.save_pretrained(folder / "base")
    model = peft.get_peft_model(
        type(base).from_pretrained(folder / "base"), ADAPTERS[kind](peft), name
    )
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.normal_()
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_peft_adapter_brings_its_base(tmp_path, kind):
    assert recorded(with_adapter(tmp_path, kind), tmp_path).load(tmp_path / "adapter") == PERFECT


def test_a_named_adapter_on_a_converted_base_and_each_without_the_other(tmp_path, lookup):
    model = with_adapter(tmp_path, "lora", "MixtralForCausalLM", name="mine")
    job = recorded(model, tmp_path)
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    torch.save(model.state_dict(), tmp_path / "whole.pt")
    assert job.load(tmp_path / "adapter") == job.load(tmp_path / "whole.pt") == PERFECT
    assert job.load(tmp_path / "base") == (CheckpointMatch(None, trained), trained)
    shutil.rmtree(tmp_path / "base")
    match, wrong = job.load(tmp_path / "adapter")
    assert (
        match.same
        and match.missing == wrong
        and 0 < len(wrong) <= len(frozen)
        and set(wrong) <= set(frozen)
    )
    assert "is a PEFT adapter" in refusal(lookup, tmp_path / "adapter")


def test_a_distributed_checkpoint(lookup, tmp_path):
    state = lookup.model.state_dict()
    moments = {f"{name}.exp_avg": tensor for name, tensor in shifted(state).items()}
    folder = tmp_path / "pytorch_model_fsdp_0"
    dcp.save(
        {"app": {"optim": moments, "model": state, "step": 3}}, checkpoint_id=folder, no_dist=True
    )
    (data,) = folder.glob("*.distcp")
    assert [lookup.load(path) for path in (tmp_path, folder, data)] == [PERFECT] * 3
    data.write_bytes(data.read_bytes()[:2000])
    assert "cut short" in refusal(lookup, folder)
    (folder / ".metadata").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    assert "not laid out" in refusal(lookup, folder) and not (tmp_path / "ran").exists()
    (folder / ".metadata").unlink()
    assert "lacks the hidden file .metadata" in refusal(lookup, folder)


SHARDED_SAVES = """
    import deepspeed, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard
    from tests.models import Lookup

    def fresh():
        model = Lookup(rows=51)
        model.load_state_dict(torch.load("live.pt"))
        model.head.weight.requires_grad_(False)
        return model

    dist.init_process_group("gloo")
    model = fully_shard(fresh(), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    state, optimizer = get_state_dict(model, torch.optim.AdamW(model.parameters(), lr=0))
    dcp.save({"model": state, "optimizer": optimizer}, checkpoint_id="fsdp2")
    torch.save(state, f"dtensors-{dist.get_rank()}.pt")

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    for stage in (2, 3):
        model = fresh()
        sizes = {"reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4, "stage3_param_persistence_threshold": 0}
        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage, **sizes}}
        optimizer = torch.optim.AdamW([{"params": [model.head.bias]}, {"params": [model.embed.weight]}])
        deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0].save_checkpoint(f"zero{stage}")
"""


@pytest.mark.slow
def test_what_two_ranks_save(tmp_path):
    from tests.support import ROOT

    job = recorded(Lookup(rows=51), tmp_path)
    torch.save(job.model.state_dict(), tmp_path / "live.pt")
    command = ["torchrun", "--standalone", "--nproc_per_node=2", script(tmp_path, SHARDED_SAVES)]
    done = run(command, tmp_path, {"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stderr
    assert [job.load(tmp_path / name) for name in ("fsdp2", "zero2", "zero3")] == [PERFECT] * 3
    assert "one rank's part" in refusal(job, tmp_path / "dtensors-0.pt")
    first, second = tmp_path.glob("zero3/*/*_optim_states.pt")
    first.unlink()
    assert "2 ranks saved it, and it has the files of 1" in refusal(job, tmp_path / "zero3")
    second.unlink()
    assert "stage 3 keeps the weights in" in refusal(job, tmp_path / "zero3")


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize(
    ("suffix", "scales", "expanded"),
    [
        (None, None, 1),
        ("_scale", torch.tensor(0.5), 0.5),
        ("_scale", torch.arange(1.0, 51).view(50, 1), torch.arange(1.0, 51).view(50, 1)),
        (
            "_scale_inv",
            torch.tensor([[2.0], [3.0]]),
            torch.tensor([2.0] * 32 + [3.0] * 18).view(50, 1),
        ),
    ],
)
def test_float8_with_its_scales(tmp_path, save, dtype, suffix, scales, expanded):
    model = Lookup()
    state = {name: tensor.to(dtype) for name, tensor in model.state_dict().items()}
    model.load_state_dict(state)
    if suffix:
        state["embed.weight" + suffix] = scales
        model.embed.weight.data *= expanded
    save(state, tmp_path / "fp8")
    assert recorded(model, tmp_path).load(tmp_path / "fp8") == PERFECT


def test_other_shapes_and_quantised_integers_are_never_loaded(lookup, tmp_path):
    state = lookup.model.state_dict()
    save_file(
        state | {"embed.weight": torch.ones(49, 4), "head.weight": torch.ones(3, 4).char()},
        tmp_path / "some",
    )
    lacking = ["embed.weight", "head.weight"]
    assert lookup.load(tmp_path / "some") == (CheckpointMatch(False, lacking), lacking)
    save_file({"embed.weight": torch.ones(49, 4)}, tmp_path / "none")
    assert "embed.weight as float32[49, 4], and the model as float32[50, 4]" in refusal(
        lookup, tmp_path / "none"
    )


@pytest.mark.parametrize("writer", WRITERS)
def test_code_in_a_checkpoint_is_not_run(lookup, tmp_path, writer):
    WRITERS[writer](
        {"extra": Payload(tmp_path / "ran"), "model": lookup.model.state_dict()}, tmp_path / "file"
    )
    assert lookup.load(tmp_path / "file") == PERFECT and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (WRITERS["zip"], "a pickled module (tests.models.Lookup)"),
        (WRITERS["pre-zip"], "a pickled module"),
        (
            lambda model, path: torch.save({"epoch": 1, "ema": model, "loss": torch.ones(1)}, path),
            "a pickled module",
        ),
        (
            lambda model, path: torch.jit.trace(model, token_rows()).save(path),
            "a TorchScript archive",
        ),
    ],
)
def test_a_whole_module_needs_trust(lookup, tmp_path, save, cause):
    save(copy.deepcopy(lookup.model), tmp_path / "whole.pt")
    for path in (tmp_path / "whole.pt", tmp_path):
        said = refusal(lookup, path)
        assert cause in said and "--trust" in said and "copy" not in said
        assert lookup.load(path, trusted=True) == PERFECT


@pytest.mark.parametrize("save", [*WRITERS.values(), save_file])
def test_a_file_cut_anywhere_is_called_incomplete_even_beside_a_whole_one(lookup, tmp_path, save):
    save(lookup.model.state_dict(), tmp_path / "model_1.bin")
    whole = (tmp_path / "model_1.bin").read_bytes()
    for length in (0, *range(9, len(whole), 41), len(whole) - 1):
        (tmp_path / "model.bin").write_bytes(whole[:length])
        assert "copy is complete" in refusal(lookup, tmp_path), length


def test_other_files_are_refused_as_what_they_are(lookup, tmp_path):
    torch.save(lookup.model.state_dict(), tmp_path / "real.pt")
    with tarfile.open(tmp_path / "a tar archive", "w") as archive:
        archive.add(tmp_path / "real.pt")
    with zipfile.ZipFile(tmp_path / "a zip file", "w") as archive:
        archive.write(tmp_path / "real.pt")
    (tmp_path / "compressed with gzip").write_bytes(
        gzip.compress((tmp_path / "real.pt").read_bytes())
    )
    (tmp_path / "a Git LFS pointer").write_text(
        "version https://git-lfs.github.com/spec/v1\nsize 9\n"
    )
    (tmp_path / "a GGUF file").write_bytes(b"GGUF\3\0\0\0")
    (tmp_path / "neither").write_text(json.dumps({"model_type": "llama"}))
    torch.save(copy.deepcopy(lookup.model).to("meta").state_dict(), tmp_path / "meta tensors")
    os.mkfifo(tmp_path / "a pipe")
    (tmp_path / "real.pt").unlink()
    for path in tmp_path.iterdir():
        cause = refusal(lookup, path).removeprefix(f"cannot read the weights in {path}")
        assert path.name in cause and "complete" not in cause


@pytest.mark.slow  # it needs a disk with sparse files
def test_a_file_larger_than_the_memory_is_read_tensor_by_tensor(lookup, tmp_path):
    save_file(lookup.model.state_dict(), tmp_path / "small")
    raw = (tmp_path / "small").read_bytes()
    length = int.from_bytes(raw[:8], "little")
    header, data, hole = json.loads(raw[8 : 8 + length]), raw[8 + length :], 1 << 39
    header["hole"] = {"dtype": "U8", "shape": [hole], "data_offsets": [len(data), len(data) + hole]}
    head = json.dumps(header).encode()
    with (tmp_path / "large").open("wb") as file:
        file.write(len(head).to_bytes(8, "little") + head + data)
        file.truncate(file.tell() + hole)
    try:
        assert lookup.load(tmp_path / "large") == PERFECT
    finally:
        (tmp_path / "large").unlink()
