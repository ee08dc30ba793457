"""What an engine takes and gives, as plain data for whoever will run it."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..compat import gpus, library
from ..errors import FormatError, UnknownLayerError
from ..findings import MixedPrecision
from ..lowering.assembly import Assembly
from ..lowering.building import Target
from ..program.signature import Signature, TensorInput
from ..reference.reading import read
from ..runtime.self_test import make_self_tests, require_well_formed
from .report import as_json

FORMAT = "fx-trt-converters engine"
VERSION = 1


def describe_engine(
    assembly: Assembly,
    target: Target,
    shapes: Mapping[str, Sequence[int | str]],
    signature: Signature,
    precision: MixedPrecision | None,
    notes: Sequence[str],
) -> dict[str, Any]:
    """`shapes` are by the name of each input and output."""
    definition = assembly.net.definition
    profiles = assembly.profiles or [assembly.inputs]
    inputs = [spec for spec in signature.inputs if isinstance(spec, TensorInput)]

    def tensor(port: Any) -> dict[str, Any]:
        return {
            "name": port.name,
            "dtype": str(library.TORCH_TYPES[port.dtype.name]).removeprefix("torch."),
            "shape": list(shapes[port.name]),
        }

    def bounds(extents: Any) -> dict[str, list[int]]:
        fields = {"min": "low", "opt": "optimum", "max": "high"}
        return {key: [getattr(extent, name) for extent in extents] for key, name in fields.items()}

    return {
        "format": FORMAT,
        "version": VERSION,
        "tensorrt": library.version(),
        "gpus": list(map(gpus.spell, target.capabilities_for(assembly))),
        "inputs": [tensor(definition.get_input(i)) for i in range(definition.num_inputs)],
        "outputs": [tensor(definition.get_output(i)) for i in range(definition.num_outputs)],
        "writes": {write.name: inputs[write.input].name for write in signature.writes},
        "index_ranges": {spec.name: list(spec.index_range) for spec in inputs if spec.index_range},
        "profiles": [{spec.name: bounds(spec.extents) for spec in specs} for specs in profiles],
        "precision": precision and as_json(precision),
        "tf32": target.tf32,
        "notes": list(notes),
        "self_tests": self_tests_of(assembly),
    }


def self_tests_of(assembly: Assembly) -> list[dict[str, Any]]:
    try:
        plan = read(assembly.net.definition)
        return make_self_tests(plan, assembly.profiles or [assembly.inputs])
    except UnknownLayerError:  # Only `verify=False` lets such a network get this far.
        return []


def description_text(description: Mapping[str, Any]) -> str:
    """JSON for people to read, with each list of numbers on one line."""
    text = json.dumps(description, indent=2)
    numbers = re.compile(r"\[\n(?: *(?:[-+.\de]+|null),?\n)+ *\]")
    return numbers.sub(lambda match: json.dumps(json.loads(match[0])), text) + "\n"


def read_engine(path: str) -> tuple[bytes, dict[str, Any]]:
    """An engine that `fx-trt build` wrote, and the description beside it."""
    engine = Path(path).read_bytes()
    beside = Path(f"{path}.json")
    if not beside.is_file():
        raise FormatError(f"There is no {beside}, which `fx-trt build` writes beside the engine.")
    try:
        description = json.loads(beside.read_bytes())
        if description["format"] != FORMAT or not isinstance(description["tensorrt"], str):
            raise ValueError
        is_newer = description["version"] > VERSION
        for test in () if is_newer else description.get("self_tests", ()):
            require_well_formed(test)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise FormatError(f"{beside} is damaged, or describes no engine.") from None
    if is_newer:
        raise FormatError(f"{beside} is from a later release. Upgrade fx-trt-converters.")
    digest = hashlib.sha256(engine).hexdigest()
    if description.get("sha256", digest) != digest:
        raise FormatError(f"{beside} describes another engine than {path}. Build both again.")
    if not description.get("self_tests"):
        raise FormatError(f"{beside} holds no self-test. Build the engine with this release.")
    return engine, description
