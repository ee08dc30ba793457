"""Statistics on the device, without a branch that would make it wait."""

from typing import Any

import tensorflow as tf

from outfeed_layers._reduce import SAMPLE_PLACES, SAMPLE_SIZE


def summarise(values: list[Any]) -> tuple[Any, Any]:
    dtype = tf.float64 if any(value.dtype == tf.float64 for value in values) else tf.float32
    reals = []
    integers = []
    for value in values:
        flat = tf.reshape(tf.cast(value, dtype), [-1])
        finite = tf.math.is_finite(flat)
        nans = _count(tf.math.is_nan(flat))
        good = _count(finite)
        reals += [tf.stack(_moments(flat, finite, tf.cast(good, dtype))), _sample(flat)]
        integers += [_count(tf.equal(flat, 0)), nans, tf.size(flat) - good - nans, tf.rank(value)]
        integers += [tf.shape(value), _nonzeros_by_unit(value, flat)]
    return tf.concat(reals, 0), tf.concat([tf.reshape(part, [-1]) for part in integers], 0)


def _sample(flat: Any) -> Any:
    size = tf.size(flat)
    spread = tf.cast(SAMPLE_PLACES * tf.cast(size, tf.float64), tf.int32)
    places = tf.where(size > SAMPLE_SIZE, spread, tf.range(SAMPLE_SIZE))
    return tf.gather(flat, places[: tf.minimum(size, SAMPLE_SIZE)])


def _nonzeros_by_unit(value: Any, flat: Any) -> Any:
    """Even the rank may be unknown while tracing. With fewer than two axes this is empty."""
    flags = tf.reshape(tf.cast(tf.not_equal(flat, 0), tf.int32), tf.shape(value))
    counts = tf.reshape(tf.reduce_sum(flags, tf.range(tf.maximum(tf.rank(value) - 1, 0))), [-1])
    return counts[: tf.size(counts) * tf.cast(tf.rank(value) > 1, tf.int32)]


def _count(flags: Any) -> Any:
    return tf.reduce_sum(tf.cast(flags, tf.int32))


def _moments(flat: Any, finite: Any, count: Any) -> list[Any]:
    low = tf.reduce_min(tf.where(finite, flat, flat.dtype.max))
    high = tf.reduce_max(tf.where(finite, flat, flat.dtype.min))
    # Scaled so that squares neither overflow nor vanish, by a number whose inverse is normal.
    tiny = float(flat.dtype.max) ** -0.9
    unit = tf.clip_by_value(tf.maximum(-low, high), tiny, 1 / tiny)
    scaled = tf.where(finite, flat / unit, tf.zeros_like(unit))
    mean = tf.reduce_sum(scaled) / count
    squares = tf.where(finite, tf.square(scaled - mean), tf.zeros_like(unit))
    return [mean * unit, tf.sqrt(tf.reduce_sum(squares) / count) * unit, low, high]
