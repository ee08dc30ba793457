"""Building passes from a mapping, or from a TOML or JSON file."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnx_quant_prep.errors import InputError, suggestion
from onnx_quant_prep.io.files import PathLike, check_version, read_document
from onnx_quant_prep.select.passes import BUILT_IN
from onnx_quant_prep.select.passes.base import PreprocessorPass

VERSION = 1


def passes_from_config(config: Mapping[str, Any] | PathLike) -> list[PreprocessorPass]:
    label = "the config"
    document = config
    if isinstance(config, str | os.PathLike):
        path = Path(config)
        if path.suffix.lower() not in (".toml", ".json"):
            raise InputError(f"the config {path} must be a .toml or a .json file.")
        label = str(path)
        document = read_document(path, toml=path.suffix.lower() == ".toml")
    if not isinstance(document, Mapping):
        raise InputError(f"{label} must be a table with a list called 'passes'.")
    settings = _keys(document, ["version", "passes"], label)
    check_version(settings.get("version", VERSION), VERSION, label)
    if not isinstance(entries := settings.get("passes"), list | tuple):
        raise InputError(f"{label} needs a list called 'passes'.")
    return [_build(entry, f"passes[{number}] of {label}") for number, entry in enumerate(entries)]


def _keys(table: Mapping[Any, Any], allowed: list[str], where: str) -> dict[str, Any]:
    """The table with its keys in their usual spelling, whatever their case."""
    result = {}
    for key, value in table.items():
        usual = str(key).strip().lower().replace("-", "_")
        if usual not in allowed:
            hint = suggestion(usual, allowed) or f" It takes: {', '.join(allowed)}."
            raise InputError(f"unknown key {key!r} in {where}.{hint}")
        if usual in result:
            raise InputError(f"the key {usual!r} appears twice in {where}.")
        result[usual] = value
    return result


def _build(entry: Any, where: str) -> PreprocessorPass:
    table = {"type": entry} if isinstance(entry, str) else entry
    pairs = list(table.items()) if isinstance(table, Mapping) else []
    name = next((value for key, value in pairs if str(key).strip().lower() == "type"), None)
    if not isinstance(name, str):
        raise InputError(f"{where} must be the name of a pass, or a table with it under 'type'.")
    kind = next((k for known, k in BUILT_IN.items() if known.lower() == name.strip().lower()), None)
    if kind is None:
        hint = suggestion(name, BUILT_IN) or f" The passes are: {', '.join(BUILT_IN)}."
        raise InputError(f"unknown pass {name!r} in {where}.{hint}")
    parameters = list(inspect.signature(kind).parameters)
    arguments = _keys(table, ["type", *parameters], where)
    if missing := [parameter for parameter in parameters if parameter not in arguments]:
        raise InputError(f"{kind.__name__} in {where} needs the key {missing[0]!r}.")
    try:
        return kind(*(arguments[parameter] for parameter in parameters))
    except InputError as error:
        raise InputError(f"in {where}: {error}") from error
