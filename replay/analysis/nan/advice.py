"""A NaN's source in words, with a fix at its birth."""

from __future__ import annotations

from dataclasses import replace

from ...results.diagnosis import NanOrigin, Remedy
from ...results.finding import show
from ...store.records import Divergence
from ..causes.cause import Cause, Fix
from ..causes.proof import as_sentence
from ..causes.study import FaultStudy
from ..trace.trace import as_samples
from .origin import NanSource

_AT_ZERO = "Keep what {op} gets away from 0"
_FIXES_BY_OP = {
    "div": Fix("Keep the divisor away from 0", "x / divisor.clamp_min(1e-6)"),
    "reciprocal": Fix(_AT_ZERO.format(op="reciprocal"), "x.clamp_min(1e-6).reciprocal()"),
    "sqrt": Fix(
        "Keep what sqrt gets above 0, where its slope is infinite", "x.clamp_min(1e-12).sqrt()"
    ),
    "rsqrt": Fix(_AT_ZERO.format(op="rsqrt"), "(x + 1e-6).rsqrt()"),
    "pow": Fix("Keep the base above 0", "x.clamp_min(1e-12) ** exponent"),
    **{
        op: Fix(f"Keep what {op} gets above 0", f"x.clamp_min(1e-12).{op}()")
        for op in ("log", "log2", "log10")
    },
    **{
        op: Fix(f"Keep what {op} gets inside -1..1", f"x.clamp(-1 + 1e-6, 1 - 1e-6).{op}()")
        for op in ("acos", "asin")
    },
    "std": Fix(
        "Add a little to the variance, since std has no slope at 0", "(x.var(dim) + 1e-12).sqrt()"
    ),
    "exp": Fix("Bound what exp gets, or work with logarithms", "x.clamp(max=80).exp()"),
    "softmax": Fix(
        "Leave at least one position of each row unmasked, or mask with torch.finfo(dtype).min, "
        "not -inf"
    ),
    "ctc_loss": Fix(
        "Zero the loss of a target that is longer than its input",
        "ctc_loss(..., zero_infinity=True)",
    ),
}
_SKIP_THE_STEP = Fix(
    "Or skip an update whose gradients are not finite",
    "if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():\n    optimizer.step()",
    "it also clips, costs a sync, and hides the cause",
)
_CHECK_THE_CONSTANTS = Fix(
    "Check what is computed without a gradient, such as targets, "
    "advantages and weights of the loss. A std or mean of too few values, and 0 / 0, give NaN"
)
_LOAD_FINITE_WEIGHTS = Fix(
    "Load a checkpoint with finite weights, and initialise any parameter that it lacks"
)
_CLIP = Fix(
    "Clip the gradients before each update",
    "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
)
_WIDER_WEIGHTS = Fix(
    "Keep trained weights in float32 or bfloat16: in float16, Adam's eps of 1e-8 is 0"
)
_CHECK_THE_OPTIMIZER = Fix(
    "Check the optimizer's learning rate and eps at that batch, and any code that writes to weights"
)
_BFLOAT16 = Fix(
    "Compute in bfloat16: float16 overflows above 65504",
    None,
    "it has less precision, and needs Ampere or newer",
)


def report_origin(origin: NanSource) -> NanOrigin:
    """Return the source as the report gives it."""
    birth = origin.birth
    remedies = [Remedy(fix.text, fix.code, fix.price, "untested") for fix in _fixes(origin)]
    report = NanOrigin(
        rank=origin.rank,
        step=origin.step,
        global_step=origin.batch.global_step if origin.batch else None,
        stage="data",
        module=None,
        op=None,
        narrowed=origin.since is not None,
        samples=as_samples(origin.samples),
        lasted=origin.lasted,
        summary=f"{_how(origin)} {_fate(origin)}".strip(),
        fixes=list(map(as_sentence, remedies)),
    )
    if _is_data(origin):
        return report
    narrowed = report.narrowed or birth.narrowed
    return replace(report, stage=birth.stage, module=birth.module, op=birth.op, narrowed=narrowed)


def cause_from(origin: NanSource, study: FaultStudy) -> Cause | None:
    """Return the fault's cause, or None where the source adds nothing to what the fault shows."""
    value = show(study.finding.value)
    if study.finding.extremes.are_finite:
        title = f"{study.op} got index {value}, which follows from a NaN"
        lead = "The index was computed from a NaN."
    elif origin.has_evidence:
        title = f"{study.op} got {value}"
        lead = f"It was not {study.op} that made the {value}."
    else:
        return None
    if origin.divergence:
        why_now = "This batch is innocent: the loss had grown before it."
    elif origin.batch is study.fault.batch:
        why_now = "It was born in this very batch."
    else:
        why_now = "This batch is innocent: it only met what an earlier one had spoiled."
    return Cause("non-finite-values", title, f"{lead} {_how(origin)}", _fixes(origin), why_now)


def _is_data(origin: NanSource) -> bool:
    return origin.data is not None or origin.birth.input is not None


def _place(origin: NanSource) -> str:
    birth = origin.birth
    if birth.in_loop:
        return "outside the model, in the loss or other code of the loop"
    if birth.module is None:
        return ""
    if not birth.module:
        return "in the model's own forward"
    return f"somewhere in {birth.module}" if birth.narrowed else f"in {birth.module}"


def _how(origin: NanSource) -> str:
    birth = origin.birth
    batch = f"batch {origin.step}"
    if data := origin.data:
        return f"It came in with the data of {batch}: {data.first_cell} is {show(data.value)}."
    if birth.input:
        return f"It came in with {batch}: the model's input {birth.input} already held it."
    if birth.stage == "loaded":
        return "The weights held NaN before the first update, as they were loaded or initialised."
    if origin.divergence:
        return _diverged(origin, origin.divergence)
    if birth.stage == "update":
        return _in_update(origin)
    if birth.came_in:
        return _came_in(origin)
    return _in_a_pass(origin)


def _in_a_pass(origin: NanSource) -> str:
    birth = origin.birth
    # A forward pass may mask a NaN, which then shows only in the gradients.
    verb = "first showed" if birth.stage == "backward" and not birth.op else "was born"
    text = f"It {verb} in the {birth.stage} pass of batch {origin.step}"
    if place := _place(origin):
        text += f", {place}"
    text += f", at {birth.op}." if birth.op else "."
    if birth.likely_op:
        text += f" The likeliest op there is {birth.likely_op}."
    elif birth.seen_in is not None:
        user = birth.seen_in or "the model itself"
        text += f" It was made without a gradient, and first used in {user}."
    elif birth.narrowed:
        text += " The capture narrows it no further."
    if origin.since is not None:
        text += (
            f" Every row has it, so the update after batch {origin.since} may have spoiled a "
            "weight there instead."
        )
    if birth.stage == "backward":
        text += " The loss was still finite."
    return text


def _diverged(origin: NanSource, divergence: Divergence) -> str:
    first, *latest = (f"{loss:.3g}" for loss in divergence.losses)
    return (
        f"Training diverged: from batch {divergence.since} on, the loss grew from {first} to "
        f"{', then '.join(latest)}, until the numbers overflowed in batch {origin.step}. "
        "The usual cause is too high a learning rate."
    )


def _came_in(origin: NanSource) -> str:
    birth = origin.birth
    text = (
        f"It came into the graph of batch {origin.step} in a tensor that has no gradient, "
        "such as a target or a reward"
    )
    use = f" by {birth.used_by}" if birth.used_by else ""
    if birth.seen_in is not None:
        use += f" in {birth.seen_in or 'the model itself'}"
    if use:
        text += f", and was first used{use}"
    return f"{text}. It was made before that, where autograd does not look."


def _in_update(origin: NanSource) -> str:
    if origin.step is None:
        return (
            f"The weights were spoiled by batch {origin.by}. "
            "The capture does not show in which earlier one."
        )
    if not origin.watched:
        return (
            f"It was born in batch {origin.step} or in its update. "
            "The capture narrows it no further."
        )
    batches = f"batch {origin.step}"
    if origin.since is not None:
        batches = f"batches {origin.since} to {origin.step}"
    return (
        f"It reached the weights in the update after batch {origin.step}. "
        f"The loss of {batches} and the gradients that were sampled were finite, "
        "so it came from the optimizer, or from a gradient outside the sample."
    )


def _fate(origin: NanSource) -> str:
    among = f", {origin.spoiled[0]} among them" if origin.spoiled else ""
    fates = {
        "weights": f"The weights stayed non-finite{among}.",
        "statistics": f"It stayed in the running statistics{among}, which evaluation uses.",
        "losses": "No loss has been finite since.",
        None: "The job died in that batch.",
    }
    return fates.get(origin.lasted, "")


def _fixes(origin: NanSource) -> list[Fix]:
    birth = origin.birth
    if _is_data(origin):
        field = origin.data.field if origin.data else birth.input
        text = f"Repair or drop the samples with non-finite {field}, "
        return [Fix(text + "or fill those cells before they are used")]
    if birth.stage == "loaded":
        return [_LOAD_FINITE_WEIGHTS]
    if origin.divergence:
        text = f"If the rate is sound, look for extreme values in batch {origin.divergence.since}"
        return [Fix("Lower the learning rate, or warm it up"), _CLIP, Fix(text)]
    calls = origin.batch.calls if origin.batch else []
    has_half_weights = any(sample.dtype == "float16" for call in calls for sample in call.weights)
    if birth.stage == "update" and origin.watched:
        return [_WIDER_WEIGHTS if has_half_weights else _CHECK_THE_OPTIMIZER]
    if birth.came_in:
        fixes = [_CHECK_THE_CONSTANTS]
    elif fix := _FIXES_BY_OP.get(birth.op or birth.likely_op or ""):
        fixes = [fix]
    else:
        fixes = [_look_closer(origin)]
        if has_half_weights or any(call.autocast == "float16" for call in calls):
            fixes.append(_BFLOAT16)
    if origin.lasted == "weights":
        fixes.append(_SKIP_THE_STEP)
    return fixes


def _look_closer(origin: NanSource) -> Fix:
    what = "these samples" if origin.samples else "that batch"
    text = (
        "Look for a division by 0, a log or sqrt of 0, a softmax of a wholly masked row, "
        f"or an overflow on {what} {_place(origin)}"
    ).strip()
    if origin.rank is None or origin.batch is None:
        return Fix(text)
    return Fix(
        f"{text}. This returns the batch",
        f"replay.load(DIR).batch(rank={origin.rank}, step={origin.step})",
    )
