"""Statistics on the device, without a branch that would make it wait."""

from typing import Any

import tensorflow as tf


def summarise(values: list[Any]) -> tuple[Any, Any]:
    dtype = tf.float64 if any(value.dtype == tf.float64 for value in values) else tf.float32
    moments, counts = [], []
    for value in values:
        flat = tf.reshape(tf.cast(value, dtype), [-1])
        finite = tf.math.is_finite(flat)
        nans, good = _count(tf.math.is_nan(flat)), _count(finite)
        moments += _moments(flat, finite, tf.cast(good, dtype))
        counts += [_count(tf.equal(flat, 0)), nans, tf.size(flat) - good - nans, tf.rank(value)]
        counts.append(tf.shape(value))
    return tf.stack(moments), tf.concat([tf.reshape(count, [-1]) for count in counts], 0)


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
