"""Checks of the arguments that a bank's methods take."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from dynbuffer._bank.saved import COLUMN, PRIORITY, column_names
from dynbuffer._bank.store import Columns
from dynbuffer._errors import InvalidTypeError, InvalidValueError
from dynbuffer._load.tensors import holds_exactly

_RESERVED = "rows", PRIORITY.removeprefix(COLUMN)


def count_rows(batch: Columns, max_rows: int | None = None) -> int:
    """The number of rows, once all columns are known to be dense tensors of that length."""
    count = 0
    for name, rows in batch.items():
        if not isinstance(rows, Tensor):
            raise InvalidTypeError(
                f"{_title(name)} must be a tensor, not {type(rows).__name__}. Use torch.as_tensor, "
                "or torch.stack for a list of rows. To empty a bank, call clear()."
            )
        if rows.layout is not torch.strided or rows.is_nested or rows.is_quantized:
            raise InvalidTypeError(f"{_title(name)} must be dense, and not nested or quantized.")
        if rows.ndim == 0:
            raise InvalidValueError(f"{_title(name)} must have a first dimension: add `[None]`.")
        if name == "rows":
            count = rows.shape[0]
        elif rows.shape[0] != count:
            raise InvalidValueError(
                f"{_title(name)} has {rows.shape[0]} entries for {count} rows, but needs one for "
                "each. To choose among a bank's rows, use keep(); to start again, clear()."
            )
    if max_rows is not None and count > max_rows:
        raise InvalidValueError(
            f"{count} rows do not fit a bank with max_rows={max_rows}. Build the bank "
            f"with max_rows of {count} or more, or pass fewer rows."
        )
    return count


def check_match(batch: Columns, held: Columns) -> None:
    if batch.keys() != held.keys():
        raise InvalidValueError(
            f"The bank has the columns {column_names(held)}, but this batch has "
            f"{column_names(batch)}. Pass the same columns to every append."
        )
    for name, rows in batch.items():
        own = held[name]
        if not holds_exactly(own.dtype, rows.dtype) or rows.shape[1:] != own.shape[1:]:
            raise InvalidValueError(
                f"{'The bank' if name == 'rows' else _title(name)} holds rows of shape "
                f"{tuple(own.shape[1:])} and dtype {own.dtype}, but this batch has rows of shape "
                f"{tuple(rows.shape[1:])} and dtype {rows.dtype}. Reshape or cast the batch (a "
                "single row is `row[None]`), or clear() the bank."
            )
        if rows.is_meta and not own.is_meta:
            raise InvalidValueError("These rows are on the meta device and have no data to append.")


def query_dimensions(queries: object, rows: Tensor) -> tuple[int, ...]:
    """The queries' leading dimensions, once the others are known to be those of a row."""
    if not isinstance(queries, Tensor):
        raise InvalidTypeError(f"queries must be a tensor, not {type(queries).__name__}.")
    leading = queries.ndim - (rows.ndim - 1)
    if leading < 0 or queries.shape[leading:] != rows.shape[1:]:
        raise InvalidValueError(
            f"The bank holds rows of shape {tuple(rows.shape[1:])}, so the queries' shape must end "
            f"in that, but it is {tuple(queries.shape)}. Move the features to the last dimension."
        )
    return queries.shape[:leading]


def column_key(name: object) -> str:
    if not isinstance(name, str) or not name.isidentifier() or name in _RESERVED:
        raise InvalidValueError(
            f"A column cannot be named {name!r}. Use a Python identifier other than {_RESERVED}."
        )
    return COLUMN + name


def row_indices(indices: Any, size: int) -> Tensor:
    if isinstance(indices, Tensor) and indices.dtype == torch.uint8:
        raise InvalidTypeError("uint8 could be a mask or row numbers. Cast it to bool or int64.")
    try:
        chosen = torch.as_tensor(indices, device="cpu")
        is_mask = chosen.dtype == torch.bool
        if chosen.ndim != 1 or (len(chosen) and not torch.can_cast(chosen.dtype, torch.int64)):
            raise TypeError(f"these have shape {tuple(chosen.shape)} and dtype {chosen.dtype}.")
        return torch.arange(size, device="cpu")[chosen if is_mask else chosen.long()]
    except IndexError as error:
        raise InvalidValueError(f"The bank has {size} rows: {error}") from error
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidTypeError(f"Pass row numbers or a mask, in one dimension: {error}") from error


def _title(name: str) -> str:
    return "Rows" if name == "rows" else f"The column '{name.removeprefix(COLUMN)}'"


def integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InvalidTypeError(f"{name} must be an integer, but is {value!r}.")
    if not least <= operator.index(value) < 2**63:
        raise InvalidValueError(f"{name} must be at least {least} and below 2**63, but is {value}.")
    return operator.index(value)


def row_count(name: str, value: Any, size: int, least: int) -> int:
    count = integer(name, value, least)
    if count > size:
        raise InvalidValueError(
            f"Cannot choose {name}={count} rows from a bank of {size}. Check len(bank) first."
        )
    return count


def one_of(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InvalidValueError(f"{name} must be one of {choices}, but is {value!r}.")
