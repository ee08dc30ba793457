"""Inputs that outfeed-layers recorded in training are onnx-quant-prep's samples."""

import keras
import numpy as np
import pytest

from onnx_quant_prep import quantize
from outfeed_layers import NpzSink, Outfeed, OutfeedCallback, OutfeedQueue, read_npz
from tools.demo import int8


def test_recorded_inputs_calibrate_the_exported_model(tmp_path, digits, sqnr, integer_kernels):
    train, test = digits
    keras.utils.set_random_seed(0)
    queue = OutfeedQueue()
    layers = [keras.Input((8, 8), name="image"), Outfeed(queue, name="seen")]
    layers += [keras.layers.Flatten(), keras.layers.Dense(512, "relu"), keras.layers.Dense(10)]
    model = keras.Sequential(layers)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    callback = OutfeedCallback(queue, sinks=NpzSink(tmp_path / "records"), verbose=False)
    model.fit(train.images, train.labels, shuffle=False, verbose=0, callbacks=[callback])
    model.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False)

    recorded = np.concatenate([record["seen"] for record in read_npz(tmp_path / "records")])
    np.testing.assert_array_equal(recorded, train.images)
    samples = ({"image": record["seen"]} for record in read_npz(tmp_path / "records"))
    result = quantize(tmp_path / "model.onnx", samples, tmp_path / "int8.onnx", min_sqnr=30)

    measured = sqnr(
        model.predict(test.images, verbose=0), int8.predict(tmp_path / "int8.onnx", test.images)
    )
    assert measured >= 30
    assert list(result.sqnr.values()) == [pytest.approx(measured, abs=2)]
    assert integer_kernels(tmp_path / "int8.onnx")
