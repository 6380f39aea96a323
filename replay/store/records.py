"""One type for each kind of record. The reader checks a file against these annotations.

A field that a later format added has a default, which is what an older record reads as.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from ..jsonform import Json, to_json
from ..results.finding import DerivationLine, Extremes, Finding, Phase
from ..results.sample import SampleOrigin
from .format import MAX_RANKS
from .tree import StoredTensors, Tree, check_shape, check_tree

if TYPE_CHECKING:
    from pathlib import Path

    import numpy as np

    from .files import RecordFile
    from .writer import Blob

Where = Literal["model", "loader", "loop"]
BlindSpot = Literal["compiled-loop", "compiled-model", "cuda-graphs"]
Collation = Literal["stacked", "custom", "none"]
PlaceKind = Literal["attribute", "buffer", "config", "global"]
TensorRole = Literal["parameter", "buffer", "constant"]
Stage = Literal["loaded", "forward", "backward", "update"]
Lasted = Literal["weights", "statistics", "losses", "fault"]

# The names of a rank's two `NanRecord` files.
LASTING_RECORD = "nan"
FAULT_RECORD = "nan-at-fault"
NAN_MARKER = "nan-lasted"  # an empty file in the run's folder, made by the rank that warns


@dataclass(eq=False, kw_only=True)
class Record:
    """One file of a capture: a typed body, and any tensors."""

    kind: ClassVar[str]
    seq: int = 0  # a rank's records are ordered by it
    written: int | None = None  # Unix time. It is only shown: no order rests on it.

    if TYPE_CHECKING:
        file: RecordFile = field(init=False)  # set by the reader

    @property
    def path(self) -> Path:
        return self.file.path

    def blobs(self) -> dict[str, Blob]:
        """Return its tensors. Raises DamagedRecord if one does not match its checksum."""
        return self.file.blobs()

    def arrays(self) -> dict[str, np.ndarray]:
        return {key: blob.to_array() for key, blob in self.blobs().items()}

    def to_json(self) -> Json:
        return {"kind": self.kind, **to_json(self), "written": self.written or int(time.time())}

    def check(self, tensors: StoredTensors) -> None:
        """Raise ValueError for what the annotations cannot rule out."""


class _WrittenAtEveryStep(Record):
    """A record of JSON values and rows only, which can skip the slower general conversion."""

    def to_json(self) -> Json:
        body = {"kind": self.kind, **vars(self), "written": self.written or int(time.time())}
        body.pop("file", None)
        return body


@dataclass(frozen=True)
class Gpu:
    """The GPU that a rank used."""

    index: int | None = None
    name: str | None = None
    uuid: str | None = None
    driver: str | None = None
    capability: tuple[int, ...] | None = None


@dataclass(eq=False, kw_only=True)
class RankRecord(Record):
    """A process's place in its job, its machine, and what the recorder could see of it."""

    kind = "rank"
    rank: int
    world_size: int = 1
    restart: int = 0
    job: str = ""  # the same on every node of one attempt
    host: str | None = None
    python: str | None = None
    libraries: dict[str, str] = field(default_factory=dict)
    gpu: Gpu | None = None
    guard: bool = False
    tap: bool = True  # whether this torch lets the recorder see single ops
    tokenizers: list[str] = field(default_factory=list)
    blind_spots: list[BlindSpot] = field(default_factory=list)
    audits: bool = False  # it leaves evidence of the ops inside a model
    superseded: bool = False  # the process joined its group later, and went on in another folder

    def check(self, tensors: StoredTensors) -> None:
        if not (0 <= self.rank < MAX_RANKS and 0 < self.world_size <= MAX_RANKS):
            raise ValueError(f"it declares more than {MAX_RANKS} ranks")


class WeightSample(NamedTuple):
    """A few values of a parameter, to recognise a checkpoint by."""

    name: str
    offset: int | None  # in the flattened, unsharded parameter
    dtype: str
    data: str  # hex


class Setting(NamedTuple):
    """A value that a forward pass may read.

    ``owner`` is a module's name, or for a global a function's number.
    """

    kind: PlaceKind
    owner: str | int
    key: str
    value: Tree


@dataclass
class TensorRow:
    """A parameter, buffer or constant of a model, with all the names that it has there."""

    names: list[str]
    role: TensorRole
    dtype: str
    shape: list[int]
    trained: bool = True
    key: str | None = None  # of its values, where they were kept
    on_host: bool = False


class Outline(NamedTuple):
    """What a foreign module took and gave during the model's first call."""

    module: str
    inputs: list[list[int]]  # the shapes of its tensor arguments
    output: Tree
    indexes: bool  # it ran an asserting op


@dataclass(eq=False, kw_only=True)
class ModelRecord(Record):
    """A model without its weights: enough to rebuild it, and to recognise its checkpoint."""

    kind = "model"
    digest: str
    classes: dict[str, str]  # by module name
    tensors: list[TensorRow]
    config: Json | None  # read it through `stored_config`
    stock: bool  # all its code is transformers' own, so its class and config say everything
    attributes: list[Setting]
    python: str
    signature: str | None
    code_problem: str | None
    weights: list[WeightSample]
    weight_digest: str
    # By module: the dtype that a wrapper gives its floats.
    input_casts: dict[str, str] = field(default_factory=dict)
    outlines: list[Outline] = field(default_factory=list)

    @property
    def stored_config(self) -> StoredConfig | None:
        if self.config is None:
            return None
        return StoredConfig(*map(self.config.get, ("class", "values", "attention", "experts")))

    def check(self, tensors: StoredTensors) -> None:
        config = self.stored_config
        if config and not (isinstance(config.class_name, str) and isinstance(config.values, dict)):
            raise ValueError("its config is malformed")
        for outline in self.outlines:
            check_tree(outline.output, {})
        for row in self.tensors:
            check_shape(row.shape)
            if row.key is not None and tensors[row.key] != (row.dtype, row.shape):
                raise ValueError("a tensor disagrees with its data")


class StoredConfig(NamedTuple):
    """A transformers config, and the implementations of attention and experts that it chose."""

    class_name: Any
    values: Any
    attention: Any
    experts: Any


class SampleField(NamedTuple):
    """One field of one sample, as it was before collation."""

    name: str
    kind: str  # int, float or text
    shape: list[int]
    checksum: int | None
    # Without a checksum: that of the values which a probe holds, as float32.
    probe: int | None = None


@dataclass(eq=False, kw_only=True)
class FetchRecord(_WrittenAtEveryStep):
    """A batch as a DataLoader yielded it."""

    kind = "fetch"
    number: int = 0
    batch: Tree = None
    left_out: int = 0  # bytes that were over the budget
    size: int | None = None
    indices: list[int] | None = None
    stream_start: int | None = None
    position: int | None = None  # among the batches of its iterator's pass
    collation: Collation = "none"
    collate: str = ""
    samples: list[list[SampleField]] | None = None
    origins: list[SampleOrigin] | None = None  # of each index, unless they only repeat the indices
    follows_rows: bool = False  # the recorder looked for origins

    def check(self, tensors: StoredTensors) -> None:
        check_tree(self.batch, tensors)


class FetchUse(NamedTuple):
    """A step's use of a fetched batch."""

    number: int
    certain: bool  # False where the batch was paired with the step by order alone


@dataclass(eq=False, kw_only=True)
class StepRecord(Record):
    """What every record of a step says about that step."""

    step: int = 0
    oldest: int = 0  # the oldest step still kept; slots of older ones await reuse
    fetches: list[FetchUse] = field(default_factory=list)
    phase: Phase | None = None
    global_step: int | None = None
    resumed_from: str | None = None
    backward_passes: int | None = None  # how many the rank had begun
    passed_over: list[int] = field(default_factory=list)  # the latest fetches that the loop skipped
    source: str | None = None

    def check(self, tensors: StoredTensors) -> None:
        if not 0 <= self.step - self.oldest < 1 << 20:
            raise ValueError("its step numbers are out of order")


class Split(NamedTuple):
    """How DataParallel shares out a call's inputs."""

    replicas: int
    dim: int


@dataclass(eq=False, kw_only=True)
class CallRecord(StepRecord, _WrittenAtEveryStep):
    """A model call, written before it runs."""

    kind = "call"
    index: int = 0  # among the step's calls
    dropped: int = 0  # how many of the step's earlier calls were let go
    model: str | None
    target: str  # the module that was called
    inputs: Json
    positional: int
    state: list[Setting]  # what has changed since the model was described
    training: bool | str  # one flag for all modules, or a 0 or 1 for each
    autocast: str | None = None
    deterministic: bool = False
    grad: bool | None = None  # whether gradients were enabled; None in an older capture
    on_host: bool = True  # the job ran without a GPU
    autocast_on_cpu: bool = False  # on a GPU, it is CUDA's autocast unless this is set
    # Its tensors say where they lay. Otherwise all count as being on the GPU, if there was one.
    placed: bool = False
    split: Split | None = None
    # Which of the model's compiled step functions was called, in place of `target`.
    function: int | None = None
    compiled: bool = False
    graphed: bool = False  # a CUDA graph replayed it
    left_out: int = 0
    weights: list[WeightSample] = field(default_factory=list)

    def check(self, tensors: StoredTensors) -> None:
        super().check(tensors)
        for tree in (self.inputs, *(setting.value for setting in self.state)):
            check_tree(tree, tensors)
        if self.split and not 0 < self.split.replicas <= 64:
            raise ValueError("its replicas are malformed")
        if not 0 <= self.dropped <= self.index < self.dropped + 1000:
            raise ValueError("its call numbers are out of order")


class AuditedOp(NamedTuple):
    """An asserting op that ran inside a model."""

    op: str
    size: int  # of its operand
    bound: int | None
    source: str | None
    lowest: int | None = None
    highest: int | None = None
    total: int | None = None


@dataclass(eq=False, kw_only=True)
class AuditRecord(_WrittenAtEveryStep):
    """What one call really ran, for its replay to be checked against."""

    kind = "audit"
    step: int = 0
    index: int
    ops: list[AuditedOp] = field(default_factory=list)
    truncated: bool = False  # more ops followed
    returned: bool = False
    # The recorder waited for the values, so they are missing only if the job died first.
    awaited: bool = False
    has_values: bool = False


class TappedOp(NamedTuple):
    """The operands that one line gave an op during one step, all of them in range."""

    op: str
    operand: str
    source: str | None
    bound: int | None
    times: int
    lowest: float
    highest: float
    width: int | None = None  # of the operand's last dimension
    in_model: bool = False  # format 1 does not say

    @property
    def operand_at_line(self) -> tuple[str, str, str | None]:
        return self.op, self.operand, self.source

    @property
    def extremes(self) -> Extremes:
        return Extremes(self.lowest, self.highest)


@dataclass(eq=False, kw_only=True)
class OpsRecord(StepRecord):
    """The asserting ops of one step whose operands were in range."""

    kind = "ops"
    ops: list[TappedOp] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class FaultRecord(StepRecord):
    """An operand that broke its rule, written before the op launched."""

    kind = "fault"
    finding: Finding
    where: Where
    # The library's function that called the op, where the user's code did not.
    library_caller: str | None = None
    after_calls: int = 0
    bad_weights: list[str] | None = None  # None where the weights were not scanned

    def check(self, tensors: StoredTensors) -> None:
        super().check(tensors)
        check_shape(list(self.finding.shape))


@dataclass(frozen=True)
class RaisedError:
    """An exception of the job, as text."""

    type: str
    message: str
    frames: list[str]

    @property
    def headline(self) -> str:
        first_line = self.message.strip().partition("\n")[0]
        return f"{self.type}: {first_line[:200]}"


@dataclass(eq=False, kw_only=True)
class EndRecord(Record):
    """The last exception of a process, or its clean exit."""

    kind = "end"
    final: bool  # False for an exception that the job may go on to catch
    exception: RaisedError | None


class SourceLine(NamedTuple):
    """One line of the user's code."""

    file: str  # or `Cell In[2]`
    number: int
    function: str
    text: str


@dataclass(frozen=True)
class FaultLines:
    """The lines behind an operand that was recorded breaking its rule, the faulty line first."""

    op: str
    source: str | None
    extremes: Extremes  # with the op and its line, they tell which fault this is
    index: str | None  # what that line calls the operand
    indexed: str | None  # and the tensor that it indexes
    lines: list[DerivationLine]


@dataclass(eq=False, kw_only=True)
class SourcesRecord(Record):
    """What the process ran, and those lines of the user's code that a report may name."""

    kind = "sources"
    command: list[str] | None = None
    notebook: str | None = None
    cell: str | None = None  # the last one in which anything was recorded
    cell_step: int = 0  # the first step of that cell
    lines: list[SourceLine] = field(default_factory=list)
    faults: list[FaultLines] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)  # the command's options, without their values


class Spread(NamedTuple):
    """Where a tensor is not finite, along the two axes that may be the batch's.

    None where that was not looked at.
    """

    shape: list[int]
    first: list[int] | None
    second: list[int] | None = None


class Divergence(NamedTuple):
    """Losses that grew until the numbers overflowed."""

    since: int  # the first step with a raised loss
    losses: list[float]  # the one before that, and the latest


@dataclass(frozen=True)
class Birth:
    """Where a NaN or an infinity first appeared, as closely as the recorder could tell."""

    stage: Stage
    module: str | None = None  # the innermost one that is known to hold the birth
    op: str | None = None
    # Without ``op``: the one kind of op there that can make a NaN of finite values.
    likely_op: str | None = None
    narrowed: bool = True  # it may lie in a part of ``module``, or anywhere if that is None
    in_loop: bool = False  # outside every model
    seen_in: str | None = None  # the first module that is known to have used it
    from_outside: bool = False  # it may have come from values without a gradient, as the data's are
    came_in: bool = False  # it did: it was made where autograd does not look
    used_by: str | None = None  # where it came in: the op that took it
    input: str | None = None  # the call's argument that already held it
    spreads: list[Spread] = field(default_factory=list)  # in the order in which it spread


@dataclass(eq=False, kw_only=True)
class NanRecord(Record):
    """The birth of a NaN or an infinity, and what became of it."""

    kind = "nan"
    step: int
    birth: Birth
    lasted: Lasted | None  # None while it may yet be skipped
    since: int | None = None  # an earlier step that it may belong to
    fault_step: int | None = None
    spoiled: list[str] = field(default_factory=list)  # weights or running statistics
    divergence: Divergence | None = None


@dataclass(eq=False, kw_only=True)
class TokenizerRecord(Record):
    """A tokenizer's sizes and special ids. Its tensors hold its vocabulary and definition."""

    kind = "tokenizer"
    size: int
    base_size: int
    roles: dict[str, int | None]
    special: list[int]
    added: list[int]


@dataclass(frozen=True)
class GpuHealth:
    """What the driver said of a GPU. None means unknown, which is not the same as healthy."""

    uuid: str | None = None
    driver: str | None = None
    new_ecc_errors: int | None = None
    row_remap_failed: bool | None = None
    xids: list[int] | None = None


@dataclass(eq=False, kw_only=True)
class JobRecord(Record):
    """What only the job's parent could see."""

    kind = "job"
    command: list[str]
    status: int | None  # negative for a signal
    received: list[str]  # signals that were handed on
    oom_kills: int | None
    gpus: list[GpuHealth]


KINDS: dict[str, type[Record]] = {
    cls.kind: cls
    for cls in (
        RankRecord,
        ModelRecord,
        FetchRecord,
        CallRecord,
        AuditRecord,
        OpsRecord,
        FaultRecord,
        EndRecord,
        NanRecord,
        SourcesRecord,
        TokenizerRecord,
        JobRecord,
    )
}
