"""From the path that the user gave to the state dicts that fit the model best, or to the reason why none does."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch.nn import Module

from ...errors import ReplayError
from ...frameworks.checkpoints.files import ADAPTER_FILE, base_of_adapter
from ...store.records import ModelRecord, TensorRow
from .matching import Fit, Matcher
from .search import Search
from .stored import StateDict, Unreadable


def best_fits(
    path: Path, model: ModelRecord, trusted: bool, modules: Mapping[str, Module] | None
) -> list[Fit]:
    """The fits that hold the most parameters, of which there is at least one. Raises ReplayError."""
    try:
        if not os.path.exists(path):
            raise ReplayError(
                f"{path} does not exist. Give --weights a checkpoint's file or folder."
            )
        return _Opening(model, trusted, modules).best_fits(path)
    except Unreadable as refusal:
        raise ReplayError(str(refusal)) from None
    except OSError as error:
        raise ReplayError(
            f"cannot read {error.filename}: {error.strerror}. Check that you can list it."
        ) from None


class _Opening:
    def __init__(
        self, model: ModelRecord, trusted: bool, modules: Mapping[str, Module] | None
    ) -> None:
        self._trusted, self._is_rebuilt = trusted, modules is not None
        self._matcher = Matcher(model, modules or {})
        self._parameters = {
            row.names[0]: row for row in model.tensors if row.role == "parameter" and row.names
        }
        self._bases: dict[Path, Fit | None] = {}

    def best_fits(self, path: Path) -> list[Fit]:
        search = Search(path, self._trusted)
        states, fits = self._search(search)
        most = max(map(self._coverage, fits), default=0)
        left_out = [state.left_out for state in states if state.left_out]
        if left_out and 2 * most <= len(self._parameters):
            raise left_out[0]
        if search.refusals and most == 0:
            raise search.refusals[0]
        if most == 0:
            raise ReplayError(self._why_none(path, states, fits))
        return [fit for fit in fits if self._coverage(fit) == most]

    def _search(self, search: Search) -> tuple[list[StateDict], list[Fit]]:
        """Goes down into folders only while parameters are lacking."""
        states: list[StateDict] = []
        fits: list[Fit] = []
        for level in search.levels():
            states += level
            fits += [self._on_its_base(fit) for state in level for fit in self._matcher.fits(state)]
            if any(self._coverage(fit) == len(self._parameters) for fit in fits):
                break
        return states, fits

    def _coverage(self, fit: Fit) -> int:
        return sum(name in self._parameters for name in fit.tensors)

    def _on_its_base(self, fit: Fit) -> Fit:
        """An adapter's file holds only what was trained."""
        folder = base_of_adapter(fit.state.path.parent) if fit.is_adapter and fit.tensors else None
        if folder is None:
            return fit
        if folder not in self._bases:
            self._bases[folder] = self._base(folder)
        base = self._bases[folder]
        return fit if base is None else replace(fit, tensors=base.tensors | fit.tensors)

    def _base(self, folder: Path) -> Fit | None:
        try:
            states = next(Search(folder, self._trusted).levels())
        except Unreadable:  # the report then says what is lacking
            return None
        fits = [fit for state in states for fit in self._matcher.fits(state) if not fit.is_adapter]
        return max(fits, key=self._coverage, default=None)

    def _why_none(self, path: Path, states: list[StateDict], fits: list[Fit]) -> str:
        stored = [name for state in states for name in state.tensors]
        if not stored:
            return f"{path} holds no weights. Give --weights a checkpoint's file or folder."
        misshapen = max((fit.misshapen for fit in fits), key=len, default={})
        for name, tensor in misshapen.items():
            if name in self._parameters:
                dtype = str(tensor.dtype).removeprefix("torch.")
                return (
                    f"{path} has {name} as {dtype}{list(tensor.shape)}, and the model as "
                    f"{_outline(self._parameters[name])}. Give the checkpoint of this model, whole and not quantised."
                )
        if all(ADAPTER_FILE.match(state.path.name) for state in states):
            return f"{path} is a PEFT adapter that the model did not have. Give the merged weights, or its own adapter."
        remedy = "Give the checkpoint of this model."
        if not self._is_rebuilt:
            remedy += " If it is, its names may need converting, and for that the model must be rebuilt: try --trust."
        wanted = next(iter(self._parameters), "")
        return f"{path} has none of the model's parameters, such as {wanted}; it has {stored[0]}. {remedy}"


def _outline(row: TensorRow) -> str:
    return f"{row.dtype}{list(row.shape)}"
