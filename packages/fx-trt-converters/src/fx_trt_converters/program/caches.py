"""Hugging Face's key-value caches as plain tensors, which is how an engine takes and gives them."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch

from ..compat.torch_internals import pytree
from ..errors import InputError

LENGTH_AXIS = 2


class KeyValueCache(NamedTuple):
    """A tensor of shape (batch, heads, length, width) for each layer."""

    key: list[torch.Tensor]
    value: list[torch.Tensor]
    cross_key: list[torch.Tensor]
    """Of the attention to an encoder's output. Empty in a model without an encoder."""
    cross_value: list[torch.Tensor]


class StaticKeyValueCache(NamedTuple):
    """The same at a fixed length, which the model overwrites."""

    key: list[torch.Tensor]
    value: list[torch.Tensor]
    cross_key: list[torch.Tensor]
    cross_value: list[torch.Tensor]
    length: list[torch.Tensor]
    """For each layer, the number of tokens that it holds."""


@torch.library.custom_op("fx_trt::update_cache", mutates_args=())
def _update(cache: torch.Tensor, positions: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
    """`positions` are consecutive, and nothing else reads `cache`."""
    return cache.index_copy(LENGTH_AXIS, positions, update)


_update.register_fake(lambda cache, *_: torch.empty_like(cache))
UPDATE = torch.ops.fx_trt.update_cache.default


def unpack(tree: Any) -> Any:
    """`tree` with plain tensors in place of each cache of transformers."""
    transformers = sys.modules.get("transformers.cache_utils")
    if transformers is None:
        return tree

    def is_cache(item: Any) -> bool:
        return isinstance(item, transformers.Cache)

    if not any(map(is_cache, pytree.tree_leaves(tree, is_cache))):
        return tree
    return pytree.tree_map_only(transformers.Cache, _unpacked, tree, is_cache)


def _unpacked(cache: Any) -> KeyValueCache | StaticKeyValueCache:
    own = _filled_layers(getattr(cache, "self_attention_cache", cache))
    cross = []
    if hasattr(cache, "cross_attention_cache"):
        cross = _filled_layers(cache.cross_attention_cache)
        cross = [layer for index, layer in enumerate(cross) if cache.is_updated.get(index)]
    tensors = [
        [getattr(layer, name) for layer in layers]
        for layers in (own, cross)
        for name in ("keys", "values")
    ]
    if own and type(own[0]).__name__ == "StaticLayer":
        tensors.append([layer.cumulative_length for layer in own])
        return StaticKeyValueCache(*tensors)
    return KeyValueCache(*tensors)


def _filled_layers(cache: Any) -> list[Any]:
    layers = getattr(cache, "layers", [cache])
    kinds = {type(layer).__name__ for layer in layers}
    counts_itself = all(torch.is_tensor(getattr(x, "cumulative_length", None)) for x in layers)
    if kinds == {"StaticLayer"} and counts_itself:
        if not all(layer.is_initialized for layer in layers):
            raise InputError(
                "This StaticCache has no memory yet, and an engine writes into the memory that it "
                "is given. Call `cache.early_initialization(batch, heads, width, dtype, device)`."
            )
    elif other := kinds - {"DynamicLayer"}:
        raise InputError(
            f"A cache with {' and '.join(sorted(other))} holds more than keys and values, and "
            "does not convert. Pass a `transformers.DynamicCache()` that was made without a "
            "config, or `use_cache=False`."
        )
    return [layer for layer in layers if layer.keys is not None and layer.keys.dim() > 1]


def pack(tree: Any) -> Any:
    """The inverse of `unpack`. The caches are new objects around the same tensors."""
    kinds = (KeyValueCache, StaticKeyValueCache)

    def is_cache(item: Any) -> bool:
        return isinstance(item, kinds)

    if not any(map(is_cache, pytree.tree_leaves(tree, is_cache))):
        return tree
    return pytree.tree_map_only(kinds, _packed, tree, is_cache)


def _packed(cache: KeyValueCache | StaticKeyValueCache) -> Any:
    from transformers import EncoderDecoderCache

    is_static = isinstance(cache, StaticKeyValueCache)
    own = _static(cache) if is_static else _dynamic(cache.key, cache.value)  # type: ignore[arg-type]
    if not cache.cross_key:
        return own
    return EncoderDecoderCache(own, _dynamic(cache.cross_key, cache.cross_value))


def _dynamic(keys: list[torch.Tensor], values: list[torch.Tensor]) -> Any:
    from transformers import DynamicCache

    # The constructor copies what it is given, so it gets no tokens.
    pairs = list(zip(keys, values, strict=True))
    cache = DynamicCache([(key[:, :, :0], value[:, :, :0]) for key, value in pairs])
    for layer, (key, value) in zip(cache.layers, pairs, strict=True):
        layer.keys = key
        layer.values = value
    return cache


def _static(tensors: StaticKeyValueCache) -> Any:
    from transformers import Cache, StaticCache, StaticLayer

    layers = []
    for key, value, length in zip(tensors.key, tensors.value, tensors.length, strict=True):
        layer = StaticLayer(key.shape[LENGTH_AXIS])
        layer.keys = key
        layer.values = value
        layer.cumulative_length = length
        layer.device = key.device
        layer.is_initialized = True
        layers.append(layer)
    cache = StaticCache.__new__(StaticCache)  # Its own constructor needs the model's config.
    Cache.__init__(cache, layers=layers)
    return cache


def is_empty(item: Any) -> bool:
    return isinstance(item, KeyValueCache) and not item.key
