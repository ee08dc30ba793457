"""What a bank refuses, and how it says so."""

import operator
from typing import Any

import torch
from torch import Tensor


def check_fit(rows: Tensor, max_rows: int | None) -> None:
    check_batch(rows)
    if max_rows is not None and rows.shape[0] > max_rows:
        raise ValueError(
            f"{rows.shape[0]} rows do not fit a bank with max_rows={max_rows}. Build the bank "
            f"with max_rows of {rows.shape[0]} or more, or pass fewer rows."
        )


def check_match(rows: Tensor, held: Tensor) -> None:
    if rows.shape[1:] != held.shape[1:] or rows.dtype != held.dtype:
        raise ValueError(
            f"The bank holds rows of shape {tuple(held.shape[1:])} and dtype {held.dtype}, but "
            f"this batch of shape {tuple(rows.shape)} has rows of shape {tuple(rows.shape[1:])} "
            f"and dtype {rows.dtype}. Reshape or cast the batch (a single row is `row[None]`), or "
            "clear() the bank."
        )
    if rows.is_meta and not held.is_meta:
        raise ValueError("These rows are on the meta device and have no data to append.")


def check_batch(rows: Tensor) -> None:
    if not isinstance(rows, Tensor):
        raise TypeError(f"Rows must be a tensor, not {type(rows).__name__}. {_remedy(rows)}")
    if rows.layout != torch.strided or rows.is_nested or rows.is_quantized:
        raise TypeError("Rows must be a dense tensor, not a sparse, nested or quantized one.")
    if rows.ndim == 0:
        raise ValueError("Rows need a first dimension that counts them. Pass `value[None]`.")


def _remedy(rows: object) -> str:
    if rows is None:
        return "To empty a bank, call clear()."
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], Tensor):
        return "Join single rows with torch.stack, or batches with torch.cat."
    return "Use torch.as_tensor."


def integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but is {value!r}.")
    if not least <= operator.index(value) < 2**63:
        raise ValueError(f"{name} must be at least {least} and below 2**63, but is {value}.")
    return operator.index(value)
