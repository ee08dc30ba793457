"""Statistics on the device, without a branch that would make it wait."""

from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from outfeed_layers._reduce import SAMPLE_PLACES, SAMPLE_SIZE


def summarise(values: list[Any]) -> tuple[Any, Any]:
    dtype = jnp.float64 if any(value.dtype == jnp.float64 for value in values) else jnp.float32
    reals = []
    integers = []
    for value in values:
        flat = value.astype(dtype).reshape(-1)
        finite = jnp.isfinite(flat)
        nans = jnp.isnan(flat).sum()
        good = finite.sum()
        sample = flat[(SAMPLE_PLACES * flat.size).astype(int)] if flat.size > SAMPLE_SIZE else flat
        reals += [jnp.stack(_moments(flat, finite, good)), sample]
        counts = [(flat == 0).sum(), nans, flat.size - good - nans, value.ndim, *value.shape]
        integers.append(jnp.array(counts))
        if value.ndim > 1:
            integers.append((value != 0).sum(tuple(range(value.ndim - 1))))
    return _replicated(jnp.concatenate(reals)), _replicated(jnp.concatenate(integers))


def _replicated(packed: Any) -> Any:
    """The compiler might otherwise shard it, and leave each process a part that means nothing."""
    if jax.process_count() == 1:
        return packed
    distribution = keras.distribution.distribution()
    mesh = distribution.device_mesh.backend_mesh if distribution else Mesh(jax.devices(), "all")
    return jax.lax.with_sharding_constraint(packed, NamedSharding(mesh, PartitionSpec()))


def _moments(flat: Any, finite: Any, count: Any) -> list[Any]:
    low = flat.min(where=finite, initial=jnp.inf)
    high = flat.max(where=finite, initial=-jnp.inf)
    # Scaled so that squares neither overflow nor vanish, by a number whose inverse is normal.
    tiny = float(jnp.finfo(flat.dtype).max) ** -0.9
    unit = jnp.clip(jnp.maximum(-low, high), tiny, 1 / tiny)
    scaled = jnp.where(finite, flat / unit, 0.0)
    mean = scaled.sum() / count
    squares = jnp.where(finite, jnp.square(scaled - mean), 0.0)
    return [mean * unit, jnp.sqrt(squares.sum() / count) * unit, low, high]
