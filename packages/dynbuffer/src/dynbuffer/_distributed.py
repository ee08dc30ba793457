"""Keep banks apart under DDP, and bring their rows together."""

import warnings
from collections.abc import Iterable, MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from dynbuffer import _ranks, _torch
from dynbuffer._bank import MemoryBank, is_bank_rows
from dynbuffer._header import Header
from dynbuffer._module import M, choose, dynamic_slots, walk
from dynbuffer._tensors import as_bytes, identical


def keep_per_rank(model: M, names: Iterable[str] | None = None) -> M:
    """Stop DDP from overwriting each rank's dynamic buffers with rank 0's, and return the model.

    Call it on the very module that DDP will wrap, before it does, and save with
    `gather_state_dict`. `names` are those of banks or of dynamic buffers, and the default is all of
    them. Naming a plain buffer also says that its first dimension counts rows, which a checkpoint
    may join and share out.
    """
    if isinstance(model, DistributedDataParallel):
        raise TypeError(
            "DDP has already copied rank 0's buffers. Write "
            "DistributedDataParallel(keep_per_rank(model)) instead."
        )
    slots = dynamic_slots(model)
    if not slots:
        raise ValueError(
            f"{type(model).__name__} has no MemoryBank or dynamic buffer to keep per rank. Create "
            "them first, or mark existing buffers with make_dynamic."
        )
    known = slots | {
        prefix[:-1]: (bank, "rows") for prefix, bank in walk(model) if isinstance(bank, MemoryBank)
    }
    chosen = [known[name] for name in choose(known, names, "bank or dynamic buffer")]
    for module, name in chosen:
        _ranks.mark_per_rank(module, name, names is not None or is_bank_rows(module, name))
    _torch.exclude_from_ddp(model, per_rank_slots(model))
    return model


def gather(bank: MemoryBank | Tensor | None, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """The rows of all ranks in rank order, as a new tensor on every rank. All ranks must call it.

    Ranks may have different numbers of rows, or none. Without a process group, the result is a
    copy of the local rows.
    """
    rows = bank.rows if isinstance(bank, MemoryBank) else bank
    if rows is not None and not isinstance(rows, Tensor):
        raise TypeError(f"gather takes a MemoryBank or a tensor, not {type(bank).__name__}.")
    parts, given = _exchange(rows, bank._given if isinstance(bank, MemoryBank) else 0, group)
    _warn_of_repeats(parts, given, "the bank")
    return _concatenate(parts, "the rows")


def gather_state_dict(model: nn.Module) -> dict[str, Any]:
    """`model.state_dict()` with every rank's rows in the per-rank banks. All ranks must call it.

    A model that keeps its banks per rank loads its own share of them, at any world size. Any
    other model loads all the rows.
    """
    state = model.state_dict()
    gather_into(state, model)
    return state


def gather_into(state: MutableMapping[str, Any], model: nn.Module) -> None:
    """Replace the per-rank entries of the model's state dict by those of all ranks."""
    _warn_of_banks_left_out(model)
    for key, (module, name) in per_rank_slots(model).items():
        is_bank = is_bank_rows(module, name)
        own = Header.read(module.get_extra_state()) if is_bank else Header(0, 0)
        note = own, module._given if is_bank else 0
        parts, notes = _exchange(_torch.buffers(module)[name], note, None, to_host=True)
        headers = [header for header, _ in notes]
        holds_rows, first, seen = _ranks.per_rank(module)[name], parts[0], headers[0].seen
        if all(part is None for part in parts):
            continue
        sizes = [0 if part is None else len(part) if part.ndim else 1 for part in parts]
        if _all_identical(parts) and (not holds_rows or (len(parts) > 1 and max(sizes) > 0)):
            state[key] = first  # Saving every copy would repeat the rows.
        elif holds_rows:
            _warn_of_repeats(parts, [given for _, given in notes], f"'{key}'")
            state[key], seen = _concatenate(parts, f"'{key}'"), sum(h.seen for h in headers)
            table = [_ranks.Part(n, h.seen, h.seed) for n, h in zip(sizes, headers, strict=True)]
            state[key + _ranks.TABLE_SUFFIX] = _ranks.write_table(table)
        else:
            raise ValueError(
                f"The ranks differ in '{key}', and a checkpoint has room for one. If its first "
                f"dimension counts rows, add '{key}' to the names given to keep_per_rank or "
                "PerRankBanks. Otherwise make it equal on all ranks, or name only the banks."
            )
        if is_bank:
            header = Header(seen, headers[0].seed)
            state[key.removesuffix(name) + _torch.EXTRA_STATE] = header.write()


def per_rank_slots(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The module and name of every per-rank buffer, by state dict key."""
    return {
        prefix + name: (module, name)
        for prefix, module in walk(model)
        for name in _ranks.per_rank(module)
    }


def _warn_of_banks_left_out(model: nn.Module) -> None:
    if _ranks.position()[1] == 1:
        return
    for prefix, bank in walk(model):
        if isinstance(bank, MemoryBank) and "rows" not in _ranks.per_rank(bank):
            parts, _ = _exchange(bank.rows, None, None, to_host=True)
            if not _all_identical(parts):
                warnings.warn(
                    f"The ranks differ in '{prefix}rows', but it is not kept per rank, so the "
                    "state has this rank's rows only. Call keep_per_rank on the model once its "
                    "banks exist, and before DDP wraps it.",
                    stacklevel=4,
                )


def _warn_of_repeats(parts: list[Tensor | None], given: list[int], what: str) -> None:
    """`given` counts each rank's assigned or loaded rows. Appended ones may match by chance."""
    count = min(given)
    if len(parts) > 1 and count and _all_identical([p if p is None else p[:count] for p in parts]):
        warnings.warn(
            f"On every rank, {what} begins with the same {count} rows, which were assigned or "
            f"loaded. Gathering repeats them {len(parts)} times. Assign gathered rows only after "
            "the last append, and resume by loading a gathered state after keep_per_rank (in "
            "Lightning, with fit(ckpt_path=...)).",
            stacklevel=3,
        )


def _all_identical(parts: list[Tensor | None]) -> bool:
    first = parts[0]
    return first is not None and all(p is not None and identical(first, p) for p in parts)


def _exchange(
    tensor: Tensor | None, note: Any, group: "dist.ProcessGroup | None", to_host: bool = False
) -> tuple[list[Tensor | None], list[Any]]:
    """Every rank's tensor, whatever its shape and dtype, and every rank's note."""
    tensor = None if tensor is None or is_lazy(tensor) else tensor.detach()
    home = torch.device("cpu") if to_host or tensor is None else tensor.device
    if _ranks.position()[1] == 1:
        return [None if tensor is None else tensor.to(home)], [note]

    # All ranks learn all shapes first, so that they fail together and none is left waiting.
    dense = tensor is None or (tensor.layout == torch.strided and not tensor.is_meta)
    described: list[Any] = [None] * dist.get_world_size(group)
    form = None if tensor is None else (tensor.shape, tensor.dtype)
    dist.all_gather_object(described, (form, dense, note), group=group)
    if not all(dense for _, dense, _ in described):
        raise ValueError("Only dense tensors with data can be gathered, not sparse or meta ones.")
    wire = torch.device("cpu")
    if "cpu" not in dist.get_backend_config(group):  # NCCL moves only device memory.
        wire = torch.accelerator.current_accelerator() or wire
    parts: list[Tensor | None] = []
    for rank, (form, _, _) in enumerate(described):
        if form is None:
            parts.append(None)
            continue
        part = torch.empty(form[0], dtype=form[1], device=wire)
        if tensor is not None and rank == dist.get_rank(group):
            part.copy_(tensor)
        if part.numel():  # As bytes, because no backend knows every dtype.
            dist.broadcast(as_bytes(part), group=group, group_src=rank)
        parts.append(part.to(home))
    return parts, [note for _, _, note in described]


def _concatenate(parts: list[Tensor | None], what: str) -> Tensor:
    present = {rank: part for rank, part in enumerate(parts) if part is not None}
    filled = {rank: part for rank, part in present.items() if part.shape[:1] != (0,)}
    if not filled:
        return max(present.values(), key=Tensor.dim, default=torch.empty(0)).clone()
    forms = {(part.shape[1:], part.dtype) for part in filled.values()}
    if len(forms) > 1 or any(part.ndim == 0 for part in filled.values()):
        found = "; ".join(f"rank {r} has {tuple(p.shape)} {p.dtype}" for r, p in filled.items())
        raise ValueError(
            f"Cannot join {what} along the first dimension: {found}. All ranks need rows of one "
            "shape and dtype. Leave other buffers out of the names to keep per rank."
        )
    return torch.cat(list(filled.values()))
