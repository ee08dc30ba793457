"""Statistics on the device."""

from typing import Any

import tensorflow as tf


def summarise(values: list[Any]) -> tuple[Any, Any]:
    dtype = tf.float64 if any(value.dtype == tf.float64 for value in values) else tf.float32
    moments, counts = [], []
    for value in values:
        flat = tf.reshape(tf.cast(value, dtype), [-1])
        m, c = _careful(flat)
        moments.append(m)
        counts += [c, [tf.rank(value)], tf.shape(value)]
    return tf.concat(moments, 0), tf.concat(counts, 0)


def _count(flags: Any) -> Any:
    return tf.reduce_sum(tf.cast(flags, tf.int32))


def _careful(flat: Any) -> tuple[Any, Any]:
    finite = tf.math.is_finite(flat)
    nans, good = _count(tf.math.is_nan(flat)), _count(finite)
    low = tf.reduce_min(tf.where(finite, flat, flat.dtype.max))
    high = tf.reduce_max(tf.where(finite, flat, flat.dtype.min))
    unit = tf.maximum(tf.maximum(-low, high), 1e-30)
    scaled = tf.where(finite, flat / unit, 0.0)
    n = tf.cast(good, flat.dtype)
    mean = tf.reduce_sum(scaled) / n
    std = tf.sqrt(tf.reduce_sum(tf.where(finite, tf.square(scaled - mean), 0.0)) / n)
    counts = [_count(tf.equal(flat, 0)), nans, tf.size(flat) - good - nans]
    return tf.stack([mean * unit, std * unit, low, high]), tf.stack(counts)
