"""What each kind of record must hold. A checksum catches accidents; this catches a record that was made wrong."""

from __future__ import annotations

from typing import Any

from .format import MAX_RANKS, Json
from .tree import check_shape, check_tree

_NONE = type(None)
_TEXT, _COUNT = (str, _NONE), (int, _NONE)
_NUMBER = (int, float, str)


class Maybe:
    def __init__(self, shape: Any) -> None:
        self.shape = shape


class Row:
    def __init__(self, *columns: Any) -> None:
        self.columns = columns


_SITUATION = {"phase": _TEXT, "global_step": _COUNT, "resumed_from": _TEXT, "source": _TEXT}
_IN_STEP = {**_SITUATION, "seq": int, "step": int, "oldest": int, "fetches": [Row(int, bool)]}
_WEIGHTS = [Row(str, _COUNT, str, str)]
_FINDING = {
    **dict.fromkeys(("op", "kind", "operand", "dtype"), str),
    **dict.fromkeys(("value", "low", "high", "min", "max"), _NUMBER),
    **dict.fromkeys(("derived", "non_finite", "unchecked"), bool),
    **{"module": _TEXT, "source": _TEXT, "bound": _COUNT, "ignore": _COUNT, "count": int},
    **{"shape": [int], "position": [int]},
}
_KINDS: dict[str, Json] = {
    "rank": {
        **{"rank": int, "world_size": int, "restart": int, "job": str, "host": str, "python": str},
        **{"libraries": dict, "gpu": (dict, _NONE), "guard": bool, "tap": bool},
        **{"tokenizers": [str], "blind_spots": [str]},
    },
    "model": {
        **{"digest": str, "classes": dict, "stock": bool, "python": str, "signature": _TEXT, "code_problem": _TEXT},
        "tensors": [{"names": [str], "role": str, "dtype": str, "shape": [int]}],
        "config": Maybe({"class": str, "values": dict, "attention": _TEXT, "experts": _TEXT}),
        "attributes": [Row(str, str, str, object)],
        "weights": _WEIGHTS,
        "weight_digest": str,
    },
    "fetch": {
        **{"seq": int, "number": int, "batch": object, "left_out": int, "size": _COUNT, "stream_start": _COUNT},
        **{"indices": Maybe([int]), "collation": str, "collate": str},
        "samples": Maybe([[Row(str, str, [int], _COUNT)]]),
    },
    "call": {
        **_IN_STEP,
        **{"index": int, "dropped": int, "model": _TEXT, "target": str, "inputs": dict, "positional": int},
        **{"training": (bool, str), "autocast": _TEXT, "left_out": int, "weights": _WEIGHTS},
        **dict.fromkeys(("deterministic", "on_host", "compiled"), bool),
        "state": [Row(str, (str, int), str, object)],
    },
    "ops": {**_IN_STEP, "ops": [Row(str, str, _TEXT, _COUNT, int, _NUMBER, _NUMBER)]},
    "fault": {**_IN_STEP, "finding": _FINDING, "where": str, "after_calls": int, "bad_weights": Maybe([str])},
    "end": {"seq": int, "final": bool, "exception": Maybe({"type": str, "message": str, "frames": [str]})},
    "tokenizer": {"class": str, "size": int, "base_size": int, "roles": dict, "special": [int], "added": [int]},
    "job": {"command": [str], "status": _COUNT, "received": [str], "oom_kills": _COUNT, "gpus": [dict]},
}


def _check(value: Any, shape: Any, name: str) -> None:
    if isinstance(shape, Maybe):
        if value is not None:
            _check(value, shape.shape, name)
    elif isinstance(shape, dict):
        _check(value, dict, name)
        for key, inner in shape.items():
            if key not in value:
                raise ValueError(f"it has no {key}")
            _check(value[key], inner, key)
    elif isinstance(shape, list):
        _check(value, list, name)
        for item in value:
            _check(item, shape[0], name)
    elif isinstance(shape, Row):
        if not isinstance(value, list) or len(value) != len(shape.columns):
            raise ValueError(f"its {name} is malformed")
        for item, column in zip(value, shape.columns):
            _check(item, column, name)
    elif not isinstance(value, shape) or (type(value) is int and shape is not object and abs(value) > 1 << 64):
        raise ValueError(f"its {name} is malformed")
    elif shape is _NUMBER and isinstance(value, str) and value not in ("nan", "inf", "-inf"):
        raise ValueError(f"its {name} is not a number")


def check_body(body: Json, tensors: dict[str, tuple[str, list[int]]]) -> None:
    kind = body["kind"]
    _check(body, _KINDS[kind], kind)
    if kind == "fetch":
        check_tree(body["batch"], tensors)
    elif kind == "call":
        for tree in (body["inputs"], *(row[3] for row in body["state"])):
            check_tree(tree, tensors)
        if not 0 <= body["dropped"] <= body["index"] < body["dropped"] + 1000:
            raise ValueError("its call numbers are out of order")
    elif kind == "model":
        for row in body["tensors"]:
            check_tree({"t": "tensor", **row}, tensors)
    elif kind == "fault":
        check_shape(body["finding"]["shape"])
    elif kind == "rank" and not (0 <= body["rank"] < MAX_RANKS and 0 < body["world_size"] <= MAX_RANKS):
        raise ValueError(f"it declares more than {MAX_RANKS} ranks")
    if "step" in body and not 0 <= body["step"] - body["oldest"] < 1 << 20:
        raise ValueError("its step numbers are out of order")
