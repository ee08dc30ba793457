"""What a tap leaves out is named wherever its records are read."""

import keras
import numpy as np
import pytest
from keras import layers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from outfeed_layers import (
    HealthCheck,
    NpzSink,
    OutfeedCallback,
    OutfeedWarning,
    TensorBoardSink,
    probe,
    read_npz,
    tap,
)

from .support import one_backend

X = np.random.default_rng(0).normal(size=(4, 3, 2)).astype("float32")
CAUSE = r"'each/block/inner'.* in the loop of 'each'"


def looping():
    block = keras.Sequential([layers.Dense(2, name="inner")], name="block")
    model = keras.Sequential([keras.Input((3, 2)), layers.TimeDistributed(block, name="each")])
    model.compile("sgd", "mse")
    return model


@pytest.mark.quick
def test_asking_for_a_layer_in_a_loop_raises_with_the_cause():
    model = looping()
    with pytest.warns(OutfeedWarning), tap(model) as queue:
        model.predict(X, batch_size=2, verbose=0)
    with pytest.warns(OutfeedWarning):
        probed = probe(model, X)
    for values in (next(iter(queue)), queue.dequeue(), probed):
        assert "each" in values
        assert values.get("inner") is None
        with pytest.raises(KeyError, match=r"was not recorded.*in the loop of"):
            values["inner"]


@one_backend
def test_asking_for_a_cell_names_the_layer_that_has_its_output():
    cell = layers.GRUCell(2, name="cell")
    record = probe(keras.Sequential([layers.RNN(cell, name="rnn")]), X)
    with pytest.raises(KeyError, match="It records the output of 'rnn'"):
        record["cell"]


@pytest.mark.backends("tensorflow")
def test_asking_for_text_raises_with_the_cause():
    lower = layers.Lambda(lambda text: text + "", output_shape=(1,), name="text")
    model = keras.Sequential(
        [keras.Input((1,), dtype="string"), lower, layers.Hashing(4, name="ids")]
    )
    with pytest.warns(OutfeedWarning):
        record = probe(model, keras.ops.convert_to_tensor([["a"]]))
    with pytest.raises(KeyError, match="'text', which is of type string"):
        record["text"]


@one_backend
def test_each_table_sink_and_report_names_it(tmp_path, capsys):
    model = looping()
    sinks = [NpzSink(tmp_path), TensorBoardSink(tmp_path)]
    with pytest.warns(OutfeedWarning, match=CAUSE), tap(model) as queue:  # noqa: PT031
        callback = OutfeedCallback(queue, sinks=sinks)
        model.fit(X, X, verbose=0, callbacks=[callback])
        model(X)
    (sentence,) = queue.left_out
    assert sentence in capsys.readouterr().out
    assert callback.to_frame().attrs["left_out"] == queue.to_frame().attrs["left_out"] == [sentence]
    (record,) = read_npz(tmp_path)
    assert record.left_out == (sentence,)
    assert sentence in repr(record)

    sinks[1].note_gap("A gap.")
    texts = EventAccumulator(str(tmp_path / "left_out")).Reload().Tensors("left_out")
    assert texts[-1].tensor_proto.string_val == [f"    {sentence}\n    A gap.".encode()]

    model.fit(X, X, verbose=0, callbacks=[HealthCheck()])
    assert "Not checked: HealthCheck leaves out 'each/block/inner'" in capsys.readouterr().out
