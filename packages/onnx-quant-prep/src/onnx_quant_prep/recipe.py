"""The recipe file: a decision, with the calibration that it was built from."""

import base64
import hashlib
import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.errors import InputError, first_line, suggestion
from onnx_quant_prep.io.earlier_results import BLANK_SEAL, sealed
from onnx_quant_prep.io.files import check_version, read_document
from onnx_quant_prep.measure.targets import Target
from onnx_quant_prep.model import Array
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.walk import all_graphs, all_nodes
from onnx_quant_prep.rewrite.scheme import Format, Mode, OutputFormat, Plan, Scheme
from onnx_quant_prep.simplify.padding import SkipPadding
from onnx_quant_prep.simplify.simplifier import Rewrite
from onnx_quant_prep.simplify.stored import read_rewrite, write_rewrite

KIND = "onnx-quant-prep recipe"
VERSION = 7
_SWITCHES = ("assume_vnni", "split_norms", "batch_independent", "guarded", "positive_axes")
_LIMITS = ("min_sqnr", "min_agreement", "max_kl", "min_cosine")
_KEYS = ("kind", "version", "format", *_SWITCHES, *_LIMITS, "outputs", "weights", "float", "nodes")
_LATER_KEYS = ("rewrites", "proof", "seal", "every_grid")
_VECTORS = ("divisor", "mean", "output_reach", "spread")
_NODE_SWITCHES = ("full_range", "integer_sum", "integer_pool", "own_zero_point")
_CALIBRATION = ("full_range", "input_range", *_VECTORS, "loadings")
_NODE_KEYS = (
    "mode",
    "alpha",
    "float_channels",
    "integer_sum",
    "integer_pool",
    "zero_point",
    "own_zero_point",
    *_CALIBRATION,
)


@dataclass
class Recipe:
    """`weights` identifies the weights that the calibration belongs to.

    `checked` is false for a file of version 1, whose calibration has no checksum. `proof`
    identifies the graph on which the `rewrites` were found to be exact. `earlier_format` is
    the file's own format, if the plan must be migrated from that to `output_format`.
    """

    output_format: OutputFormat
    target: Target
    weights: str
    plan: Plan
    reasons: dict[str, str]
    checked: bool = True
    rewrites: tuple[Rewrite, ...] = ()
    proof: str | None = None
    earlier_format: OutputFormat | None = None

    @property
    def skip_padding(self) -> bool:
        """Whether some output is zero at padded positions."""
        return any(isinstance(each, SkipPadding) and each.zeroed for each in self.rewrites)

    def to_bytes(self) -> bytes:
        document = {
            "kind": KIND,
            "version": VERSION,
            **asdict(self.output_format),
            **{key: getattr(self.target, key) for key in (*_LIMITS, "outputs")},
            "weights": self.weights,
            "rewrites": list(map(write_rewrite, self.rewrites)),
            "proof": self.proof,
            "float": self.reasons,
            "nodes": {name: _write_scheme(scheme) for name, scheme in self.plan.items()},
            "seal": BLANK_SEAL,
        }
        return b"".join(sealed([json.dumps(document, indent=1).encode() + b"\n"]))

    def belongs_to(self, weights: str) -> bool:
        """Version 1 quantized no float16 weight, and left those out of the fingerprint."""
        return self.weights == (weights if self.checked else weights.partition("+")[0])


def fingerprint(model: Model) -> str:
    """Of the float tensors' values, whatever their names, order or place of storage."""
    tensors = [
        v.const_value for graph in all_graphs(model.graph) for v in graph.initializers.values()
    ]
    for entry in (entry for node in all_nodes(model.graph) for entry in node.attributes.values()):
        if entry.type == ir.AttributeType.TENSOR:
            tensors.append(entry.as_tensor())
    parts: list[str] = []
    for dtype in ir.DataType.FLOAT, ir.DataType.FLOAT16:
        digests = {
            hashlib.sha256(np.ascontiguousarray(tensor.numpy()).data).digest()
            for tensor in tensors
            if tensor is not None and tensor.dtype == dtype and tensor.size > 1
        }
        if digests or not parts:
            parts.append(hashlib.sha256(b"".join(sorted(digests))).hexdigest())
    return "+".join(parts)


def read_recipe(path: Path, *, may_share_grids: bool = False) -> Recipe:
    """`may_share_grids` keeps the batches' grids of a file from when those were the default."""
    document = read_document(path)
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise InputError(f"{path} is not a recipe. `quantize --save-recipe` writes one.")
    version = str(document.get("version")).strip()
    checked = version != "1"
    if version not in ("1", "2", "3", "4", "5", "6"):
        check_version(document.get("version"), VERSION, path)
    where = "at its top"
    try:
        _check_keys(document, _KEYS + _LATER_KEYS)
        # An earlier version has none of the switches that a later one added.
        switches = dict.fromkeys(_SWITCHES[1:], False) | document
        output_format = OutputFormat(
            _one_of(document, "format", get_args(Format)),
            *(_one_of(switches, key, (False, True)) for key in _SWITCHES),
        )
        reasons = {name: str(reason) for name, reason in document["float"].items()}
        recipe = Recipe(
            output_format, _read_target(document), document["weights"], {}, reasons, checked
        )
        # Versions 5 and 6 lack `every_grid` only if they are an earlier recipe, saved again.
        if version != str(VERSION) and not document.get("every_grid"):
            recipe.earlier_format = output_format
            recipe.output_format = _with_checks(output_format, may_share_grids=may_share_grids)
        where = "in its rewrites"
        recipe.rewrites = tuple(map(read_rewrite, document.get("rewrites", [])))
        recipe.proof = document.get("proof")
        where = "in its nodes"
        for name, entry in document["nodes"].items():
            where = f"in node {name!r}"
            recipe.plan[name] = scheme = _read_scheme(entry)
            if "checksum" in entry or checked:
                _verify(scheme, entry.get("checksum"))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"the recipe {path} is damaged {where}: {problem}.") from error
    return recipe


def _with_checks(earlier: OutputFormat, *, may_share_grids: bool) -> OutputFormat:
    """A guarded file shares grids only if its user asked for that."""
    is_sharing_wanted = earlier.guarded or may_share_grids
    independent = earlier.batch_independent or not is_sharing_wanted
    return replace(earlier, batch_independent=independent, guarded=True, positive_axes=True)


def _read_target(document: dict[str, Any]) -> Target:
    limits: dict[str, Any] = {key: _number({key: None} | document, key) for key in _LIMITS}
    outputs = document.get("outputs")
    if outputs is not None and not isinstance(outputs, list):
        raise ValueError("'outputs' must be a list of names")
    return Target(**limits, outputs=None if outputs is None else tuple(map(str, outputs)))


def _write_scheme(scheme: Scheme) -> dict[str, Any]:
    entry = {key: value for key in _NODE_KEYS if (value := getattr(scheme, key)) is not None}
    for key in ("float_channels", *_NODE_SWITCHES):
        if not entry[key]:
            del entry[key]
    for key in {*_VECTORS, "loadings"} & set(entry):
        array = entry[key].astype("i1" if key == "loadings" else "<f4")
        entry[key] = base64.b64encode(array.tobytes()).decode()
    if not set(_CALIBRATION).isdisjoint(entry):
        content = json.dumps([entry.get(key) for key in ("float_channels", *_CALIBRATION)])
        entry["checksum"] = hashlib.sha256(content.encode()).hexdigest()[:16]
    return entry


def _verify(scheme: Scheme, checksum: object) -> None:
    """An entry that was written by hand has neither a calibration nor a checksum."""
    if _write_scheme(scheme).get("checksum") != checksum:
        raise ValueError(
            "its calibration does not match its checksum. Restore the file, or keep only the "
            "node's 'mode' and 'alpha' and give samples, to calibrate it afresh"
        )


def _read_scheme(entry: dict[str, Any]) -> Scheme:
    _check_keys(entry, (*_NODE_KEYS, "checksum"))
    scheme = Scheme(
        _one_of(entry, "mode", get_args(Mode)), _number({"alpha": None} | entry, "alpha")
    )
    for key in _VECTORS:
        setattr(scheme, key, _vector(entry, key))
    for key in _NODE_SWITCHES:
        setattr(scheme, key, _one_of({key: False} | entry, key, (False, True)))
    if "loadings" in entry:
        loadings = np.frombuffer(base64.b64decode(entry["loadings"], validate=True), "i1")
        scheme.loadings = loadings.reshape(0 if scheme.spread is None else len(scheme.spread), -1)
    if scheme.alpha is not None and not 0 <= scheme.alpha <= 1:
        raise ValueError("'alpha' must lie between 0 and 1")
    if scheme.divisor is not None and (scheme.divisor <= 0).any():
        raise ValueError("'divisor' must be positive")
    channels = scheme.float_channels = list(entry.get("float_channels", []))
    if not all(type(n) is int and n >= 0 for n in channels) or len(set(channels)) < len(channels):
        raise ValueError("'float_channels' must be distinct whole numbers from 0 up")
    zero_point = scheme.zero_point = entry.get("zero_point")
    if zero_point is not None and not (type(zero_point) is int and 0 < zero_point < 255):
        raise ValueError("'zero_point' must be a whole number from 1 to 254")
    if "input_range" in entry:
        low, high = map(float, entry["input_range"])
        if not -math.inf < low <= 0 <= high < math.inf:
            raise ValueError("'input_range' must be finite and include zero")
        scheme.input_range = low, high
    return scheme


def _vector(entry: dict[str, Any], key: str) -> Array | None:
    if key not in entry:
        return None
    vector = np.frombuffer(base64.b64decode(entry[key], validate=True), "<f4")
    if not np.isfinite(vector).all():
        raise ValueError(f"{key!r} holds NaN or infinity")
    return vector


def _number(entry: dict[str, Any], key: str) -> float | None:
    if entry[key] is None:
        return None
    with suppress(TypeError, ValueError):
        if math.isfinite(number := float(entry[key])):
            return number
    raise ValueError(f"{key!r} is {entry[key]!r}, not a finite number")


def _one_of(entry: dict[str, Any], key: str, choices: tuple[Any, ...]) -> Any:
    value = entry[key].strip().lower() if isinstance(entry[key], str) else entry[key]
    if value not in choices:
        raise ValueError(f"{key!r} is {entry[key]!r}, not one of {json.dumps(choices)}")
    return value


def _check_keys(entry: dict[str, Any], known: tuple[str, ...]) -> None:
    for key in entry.keys() - set(known):
        raise ValueError(f"unknown key {key!r}{suggestion(key, known).replace(' Did', ', did')}")
