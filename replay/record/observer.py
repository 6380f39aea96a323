"""The interface through which a preflight follows a session. A plain capture has no observer."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..store.records import CallRecord, FetchRecord, TappedOp, Where
from ..store.writer import Blob


class RecordedCall(NamedTuple):
    """A model call as it was filed: with its step, phase and global step."""

    record: CallRecord
    blobs: dict[str, Blob]  # the tensors that the record refers to
    model_file: str  # the record of its model, which is complete once the call has returned


class Observer:
    """A listener for the job's own fetches, model calls, checked ops and backward passes.

    The recorder is paused only during `batch_fetched` and `op_checked`. The other methods run
    outside its lock, and may take as long as they like, or never return.
    """

    def before_fetch(self, iterator: Any) -> tuple[Any] | None:
        """Return a batch, in a tuple, to hand the job in place of the iterator's next one."""
        return None

    def batch_fetched(self, iterator: Any, batch: Any, origin: FetchRecord, is_held: bool) -> None:
        """A loader has yielded. With ``is_held``, a library keeps the batch until the next one."""

    def loader_ended(self, iterator: Any, is_held: bool) -> None:
        """The job is about to get StopIteration."""

    def plain_arguments(self, arguments: Any) -> Any:
        """Return a module's ``(args, kwargs)`` as they are to be recorded and passed on."""
        return arguments

    def call_recorded(self, args: Any, kwargs: dict[str, Any], call: RecordedCall) -> None:
        """A model is about to run on these arguments, which are as the job gave them."""

    def call_returned(self, output: Any) -> None:
        """The model of the last `call_recorded` has returned."""

    def op_checked(self, where: Where, passed: list[TappedOp]) -> None:
        """The guard has looked at an op. ``passed`` has its operands that were in range."""

    def backward_began(self) -> None:
        pass

    def backward_ended(self) -> None:
        pass

    def recorder_failed(self, error: Exception) -> None:
        """Recording has stopped."""
