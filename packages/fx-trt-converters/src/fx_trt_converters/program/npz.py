"""Reads the inputs of a model from `.npz` files, without unpickling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import FormatError
from ..io.files import open_archive
from .signature import Fixed, Signature, TensorInput


def read_npz(paths: Sequence[str], signature: Signature) -> Iterator[tuple[Any, ...]]:
    """The flat arguments of each call. A file has an array for each input, under its name."""
    specs = [spec for spec in signature.inputs if isinstance(spec, TensorInput)]
    for path in paths:
        if not Path(path).is_file():
            raise FormatError(f"There is no file {path}.")
        with open_archive(path, "read", "`numpy.savez`") as archive:
            arrays = {}
            for member in (name for name in archive.namelist() if name.endswith(".npy")):
                with archive.open(member) as file:
                    arrays[member.removesuffix(".npy")] = _read(file, member)
            calls = _calls(_tensors(arrays, specs), specs)
        for call in map(iter, calls):
            yield tuple(s.value if isinstance(s, Fixed) else next(call) for s in signature.inputs)


def _read(file: Any, member: str) -> Any:
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        raise FormatError(f"Its {member} is no plain array: {error}.") from None


def _tensors(arrays: dict[str, Any], specs: list[TensorInput]) -> list[torch.Tensor]:
    if len(arrays) == len(specs) == 1:
        arrays = {specs[0].name: next(iter(arrays.values()))}
    if missing := [spec.name for spec in specs if spec.name not in arrays]:
        raise FormatError(f"It needs an array for each of {missing}, and has {list(arrays)}.")
    tensors = []
    for spec in specs:
        array = arrays[spec.name]
        is_float = spec.dtype.is_floating_point
        if array.dtype.kind not in ("f" if is_float else "biu"):
            raise FormatError(f"Its '{spec.name}' is {array.dtype}, and the input is {spec.dtype}.")
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
        if not is_float and not torch.equal(tensor.to(spec.dtype).long(), tensor.long()):
            raise FormatError(f"Its '{spec.name}' has values that do not fit in {spec.dtype}.")
        tensors.append(tensor.to(spec.dtype))
    return tensors


def _calls(tensors: list[torch.Tensor], specs: list[TensorInput]) -> list[Sequence[torch.Tensor]]:
    """An extra first axis lists the calls. Without one, the rows are cut into batches."""
    extra = {tensor.dim() - len(spec.extents) for tensor, spec in zip(tensors, specs, strict=True)}
    lengths = {len(tensor) if tensor.dim() else None for tensor in tensors}
    if extra == {1} and len(lengths) == 1:
        return list(zip(*tensors, strict=True))
    if extra != {0} or len(lengths) > 1 or None in lengths:
        return [tensors]
    batches = [spec.extents[0] for spec in specs]
    low = max(batch.low for batch in batches)
    high = min(batch.high for batch in batches)
    size = min(max(batches[0].optimum, low, 1), high)
    calls: list[Any] = list(zip(*(tensor.split(size) for tensor in tensors), strict=True))
    if len(calls) > 1 and len(calls[-1][0]) < low:
        calls[-1] = [tensor[-size:] for tensor in tensors]
    return calls
