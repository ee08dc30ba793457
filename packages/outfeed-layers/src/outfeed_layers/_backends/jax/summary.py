"""Statistics on the device."""

from typing import Any

import jax.numpy as jnp


def summarise(values: list[Any]) -> tuple[Any, Any]:
    dtype = jnp.float64 if any(value.dtype == jnp.float64 for value in values) else jnp.float32
    moments, counts = [], []
    for value in values:
        m, c = _careful(value.astype(dtype).reshape(-1))
        moments.append(m)
        counts += [c, jnp.array([value.ndim, *value.shape], jnp.int32)]
    return jnp.concatenate(moments), jnp.concatenate(counts)


def _careful(flat: Any) -> tuple[Any, Any]:
    finite = jnp.isfinite(flat)
    nans, good = jnp.isnan(flat).sum(), finite.sum()
    low = flat.min(where=finite, initial=jnp.inf)
    high = flat.max(where=finite, initial=-jnp.inf)
    unit = jnp.maximum(jnp.maximum(-low, high), 1e-30)
    scaled = jnp.where(finite, flat / unit, 0.0)
    mean = scaled.sum() / good
    std = jnp.sqrt(jnp.where(finite, jnp.square(scaled - mean), 0.0).sum() / good)
    counts = [(flat == 0).sum(), nans, flat.size - good - nans]
    return jnp.stack([mean * unit, std * unit, low, high]), jnp.stack(counts)
