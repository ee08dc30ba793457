"""`OutfeedCallback`: tables, sinks and stopping at NaN."""

import csv
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

from outfeed_layers import (
    NonFinite,
    NpzSink,
    Outfeed,
    OutfeedCallback,
    OutfeedError,
    OutfeedMode,
    OutfeedQueue,
    Sink,
    read_npz,
    tap,
)

from .support import X, Y, all_close, classifier, close, fit, one_backend, replay


class Diary(Sink):
    def __init__(self):
        self.events = []

    def write(self, record):
        self.events.append(f"{record.phase} {record.step}")

    def flush(self):
        self.events.append("flush")

    def close(self):
        self.events.append("close")


def root():
    """The identity going forward, and NaN going backward."""
    return layers.Lambda(lambda x: x + ops.sqrt(x * 0), name="root")


@one_backend
def test_the_table(capsys):
    queue = OutfeedQueue()
    model = keras.Sequential([keras.Input((2,)), Outfeed(queue, name="x")])
    x = np.array([[0, 2], [4, np.nan], [np.inf, 2]], "float32")
    model.predict(x, batch_size=2, verbose=0, callbacks=[OutfeedCallback(queue, "inputs")])
    assert capsys.readouterr().out == (
        "inputs, predict (2 steps)\n"
        "name  shape      mean   std  min  max  zeros  NaN  inf\n"
        "x     (None, 2)     2  1.41    0    4  16.7%    1    1\n"
    )
    assert queue.dequeue() == {}


@pytest.mark.parametrize("statistics", [False, True])
@one_backend
def test_each_epoch_and_phase_has_its_table(capsys, statistics):
    model = classifier()
    with tap(model, "hidden", gradients=True, statistics=statistics) as queue:
        callback = OutfeedCallback(queue)
        fit(model, epochs=2, validation_data=(X[:8], Y[:8]), callbacks=[callback])
    titles = [line for line in capsys.readouterr().out.splitlines() if line.startswith("outfeed")]
    assert titles == [
        f"outfeed, epoch {epoch}, {part}"
        for epoch in (1, 2)
        for part in ("train (3 steps)", "evaluate (1 step)")
    ]
    second = np.concatenate([step["hidden_grad"] for step in replay(epochs=2)[0][3:]])
    summary = callback.history["train"]["hidden_grad"][1]
    close([summary.mean, summary.std, summary.size], [second.mean(), second.std(), second.size])
    assert list(callback.history["evaluate"]) == ["hidden"]


def test_sinks_get_every_record_in_order_and_the_queue_stays_small(tmp_path):
    model, diary = classifier(), Diary()
    with tap(model, "hidden", max_bytes=2500, overflow="error") as queue:
        model(X)
        callback = OutfeedCallback(queue, sinks=[diary, NpzSink(tmp_path)], verbose=False)
        fit(model, epochs=2, callbacks=[callback])
        model.evaluate(X, Y, verbose=0, callbacks=[callback])
    assert ", ".join(diary.events) == (
        "call 0, train 0, train 1, train 2, flush, train 3, train 4, train 5, flush, close, "
        "evaluate 0, close"
    )
    assert "call" not in callback.history
    stored = [record["hidden"] for record in read_npz(tmp_path) if record.phase == "train"]
    all_close(stored, [step["hidden"] for step in replay(epochs=2)[0]])


@one_backend
def test_last_mode_reports_the_last_step_of_each_phase():
    model, diary = classifier(), Diary()
    with tap(model, "hidden", outfeed_mode=OutfeedMode.LAST) as queue:
        callback = OutfeedCallback(queue, sinks=diary, verbose=False)
        fit(model, validation_data=(X, Y), callbacks=[callback])
    assert diary.events == ["train 2", "evaluate 2", "flush", "close"]
    assert callback.history["train"]["hidden"][0].shape == (6, 4)


@one_backend
def test_an_empty_table_says_why(capsys):
    model = classifier()
    with tap(model, phases="train") as queue:
        model.predict(X, verbose=0, callbacks=[OutfeedCallback(queue)])
    assert "no records. It keeps the phases ['train']" in capsys.readouterr().out


@one_backend
@pytest.mark.parametrize(("width", "most_unread"), [(1, 9), (2**20, 2)])
def test_the_callback_keeps_up_within_an_epoch(width, most_unread):
    queue, unread = OutfeedQueue(), []
    model = keras.Sequential([keras.Input((width,)), Outfeed(queue)])
    watch = keras.callbacks.LambdaCallback(
        on_predict_batch_end=lambda batch, logs: unread.append(len(queue))
    )
    callbacks = [OutfeedCallback(queue, verbose=False), watch]
    model.predict(np.ones((20, width), "float32"), batch_size=1, verbose=0, callbacks=callbacks)
    assert max(unread) == most_unread


@one_backend
def test_an_interrupted_run_loses_no_record(tmp_path):
    def interrupt(batch, logs):
        if batch == 14:
            raise KeyboardInterrupt

    model, stop = classifier(), keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
    with pytest.raises(KeyboardInterrupt), tap(model) as queue:
        fit(model, batch_size=1, callbacks=[OutfeedCallback(queue, sinks=NpzSink(tmp_path)), stop])
    assert [record.step for record in read_npz(tmp_path)] == list(range(15))


CRASHING_PROGRAM = """
import keras, numpy, sys
import outfeed_layers as ol

queue, x = ol.OutfeedQueue(), numpy.ones((8, 1))
model = keras.Sequential([keras.Input((1,)), ol.Outfeed(queue), keras.layers.Dense(1)])
model.compile("sgd", "mse")
crash = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: 1 / (batch - 2))
model.fit(x, x, 1, callbacks=[ol.OutfeedCallback(queue, sinks=ol.NpzSink(sys.argv[1])), crash])
"""


@pytest.mark.backends("jax")  # The quickest to import.
def test_a_program_that_crashes_leaves_all_its_records_in_the_sink(tmp_path):
    command = [sys.executable, "-c", CRASHING_PROGRAM, tmp_path]
    assert b"ZeroDivisionError" in subprocess.run(command, capture_output=True, check=False).stderr
    assert [record.step for record in read_npz(tmp_path)] == [0, 1, 2]


def test_stops_at_the_first_forward_inf(capsys):
    x = X.copy()
    x[15, 0] = 3e38  # Finite until it is doubled.
    model = classifier()
    with tap(model, gradients=True, statistics=True) as queue:
        callback = OutfeedCallback(queue, stop_on_nan=True)
        fit(model, x, epochs=3, callbacks=[callback])
    assert callback.non_finite == NonFinite(1, "doubled", "forward", nans=0, infs=1)
    assert int(model.optimizer.iterations.numpy()) == 2
    assert "stopped at step 1, forward pass: 'doubled'" in capsys.readouterr().out


def test_stops_at_the_first_backward_nan_within_a_long_execution():
    model = classifier(root(), steps_per_execution=3)
    with tap(model, gradients=True) as queue:
        callback = OutfeedCallback(queue, stop_on_nan=True, verbose=False)
        history = fit(model, epochs=3, callbacks=[callback])
    found = callback.non_finite
    assert (found.step, found.name, found.direction) == (0, "hidden_grad", "backward")
    assert history.epoch == [0]


@pytest.mark.usefixtures("mixed_float16")
@one_backend
def test_overflow_that_the_loss_scale_caused_is_no_reason_to_stop():
    def run(*extra, scale):
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), scale)
        model = classifier(*extra, optimizer=optimizer)
        with tap(model, "hidden", gradients=True) as queue:
            callback = OutfeedCallback(queue, stop_on_nan=True, verbose=False)
            fit(model, callbacks=[callback])
        summary = callback.history["train"]["hidden_grad"][0]
        assert summary.nans + summary.infs
        return callback.non_finite

    assert run(scale=2.0**30) is None
    assert run(root(), scale=4.0).step == 2  # The scale has fallen to 1, and it still overflows.


@one_backend
def test_a_nan_outside_training_is_named_once_per_run_and_stops_nothing(capsys):
    x = X.copy()
    x[15, 0] = np.nan
    model = classifier()
    with tap(model) as queue:
        callback = OutfeedCallback(queue, stop_on_nan=True, verbose=False)
        history = fit(model, epochs=2, validation_data=(x, Y), callbacks=[callback])
        model.predict(x, verbose=0, callbacks=[callback])
    assert (history.epoch, callback.non_finite) == ([0, 1], None)
    assert [line.split(" is ")[0] for line in capsys.readouterr().out.splitlines()] == [
        "outfeed: evaluate step 1, forward pass: 'doubled'",
        "outfeed: predict step 0, forward pass: 'doubled'",
    ]


@one_backend
def test_a_stop_admits_the_steps_it_did_not_see(capsys):
    x = X.copy()
    x[15, 0] = np.nan
    model = classifier()
    with tap(model, every=2) as queue:
        fit(model, x, callbacks=[OutfeedCallback(queue, stop_on_nan=True, verbose=False)])
    assert "With every=2, it may have begun in an earlier step" in capsys.readouterr().out


def test_a_nan_that_only_the_tap_computed_stops_nothing(capsys):
    model = keras.Sequential(
        [keras.Input((5,)), layers.Rescaling(1.0, name="gain"), root(), layers.Dense(1)]
    )
    model.compile("adam", "mse")
    with tap(model, gradients=True, statistics=True) as queue:
        callback = OutfeedCallback(queue, stop_on_nan=True, verbose=False)
        assert fit(model, epochs=2, callbacks=[callback]).epoch == [0, 1]
    assert callback.history["train"]["gain_grad"][1].nans
    assert capsys.readouterr().out.count("reached no weight") == 1


@pytest.mark.quick
@pytest.mark.parametrize(("part", "name"), [("x", "dense"), ("y", "y")])
def test_a_stop_says_that_the_nan_came_with_the_data(part, name, capsys):
    data = {"x": X.copy(), "y": X[:, :1].copy()}
    data[part][9, 0] = np.nan
    model = keras.Sequential([keras.Input((5,)), layers.Dense(1, name="dense")])
    model.compile("sgd", "mse")
    with tap(model) as queue:
        model.train_on_batch(X[:8], X[:8, :1])  # Compiled before the callback asked for the data.
        callback = OutfeedCallback(queue, stop_on_nan=True, verbose=False)
        fit(model, **data, callbacks=[callback])
    found = callback.non_finite
    assert (found.step, found.name, found.in_data) == (2, name, (part,))
    assert f"came with the data, in '{part}'" in capsys.readouterr().out


@one_backend
def test_missing_data_that_a_layer_fills_in_stops_nothing():
    x = np.where(X > 1, np.nan, X)
    model = keras.Sequential([keras.Input((5,)), layers.Lambda(ops.nan_to_num), layers.Dense(1)])
    model.compile("sgd", "mse")
    with tap(model, batch=True) as queue:
        callback = OutfeedCallback(queue, stop_on_nan=True, verbose=False)
        assert fit(model, x, epochs=2, callbacks=[callback]).epoch == [0, 1]


@pytest.mark.parametrize(
    ("frequency", "options"),
    [("epoch", {"gradients": True}), (1, {"gradients": True}), ("epoch", {}), (1, {"every": 9})],
    ids=str,
)
def test_checkpoints_keep_the_last_good_weights(tmp_path, frequency, options):
    class Spoiling(keras.Layer):
        """In the sixth step, the last of epoch 2, its gradient is infinite."""

        def build(self, shape):
            self.calls = self.add_weight((), "zeros", trainable=False)

        def call(self, x):
            self.calls.assign_add(1.0)
            return x + ops.sqrt(x - ops.stop_gradient(x) + ops.abs(self.calls - 6))

    def build():
        dense = [layers.Dense(2, name=name) for name in "ab"]
        model = keras.Sequential([keras.Input((5,)), dense[0], Spoiling(), dense[1]])
        model.compile("sgd", "mse")
        return model

    model, path, seen = build(), tmp_path / "last.weights.h5", []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(note.model.get_weights())
    )
    savers = [
        keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=frequency),
        keras.callbacks.BackupAndRestore(str(tmp_path / "backup"), save_freq=frequency),
    ]
    with tap(model, "a", **options) as queue:
        callback = OutfeedCallback(queue, stop_on_nan=True, verbose=False)
        fit(model, y=X[:, :2], epochs=4, callbacks=[*savers, note, callback])
    assert (callback.non_finite.step, callback.non_finite.direction) == (5, "backward")
    for saved in (path, tmp_path / "backup" / "latest.weights.h5"):
        model.load_weights(saved)
        all_close(model.get_weights(), seen[2 if frequency == "epoch" else 4], 0)


@pytest.mark.quick
def test_steps_and_epochs_go_on_after_a_resume(tmp_path):
    def preempt(epoch, logs):
        if epoch == 1:
            raise InterruptedError

    def run(*more):
        model, backup = classifier(), keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
        with tap(model, "hidden", every=2) as queue:
            callback = OutfeedCallback(queue, sinks=NpzSink(tmp_path / "records"), verbose=False)
            validation = X[:16], Y[:16]
            fit(
                model,
                X[:16],
                Y[:16],
                epochs=3,
                validation_data=validation,
                callbacks=[backup, callback, *more],
            )
            model.evaluate(*validation, batch_size=8, verbose=0, callbacks=[callback])
        return callback.history

    with pytest.raises(InterruptedError):
        run(keras.callbacks.LambdaCallback(on_epoch_begin=preempt))
    history = run()
    stored = [(r.phase, r.epoch, r.step) for r in read_npz(tmp_path / "records")]
    in_fit = [(phase, epoch, 2 * epoch) for epoch in range(3) for phase in ("train", "evaluate")]
    assert stored == [*in_fit, ("evaluate", None, 6)]
    assert [entry.epoch for entry in history["evaluate"]["hidden"]] == [1, 2, None]


@one_backend
@pytest.mark.quick
def test_statistics_reach_a_logger_that_is_listed_first(tmp_path):
    model, path = classifier(), tmp_path / "log.csv"
    with tap(model, "hidden", gradients=True, statistics=True) as queue:
        callback = OutfeedCallback(queue, logs=["std", "dead_share"], verbose=False)
        fit(
            model,
            epochs=2,
            validation_data=(X, Y),
            callbacks=[keras.callbacks.CSVLogger(path), callback],
        )
    rows = list(csv.DictReader(path.read_text().splitlines()))
    second = np.concatenate([step["hidden_grad"] for step in replay(epochs=2)[0][3:]])
    close(float(rows[1]["hidden_grad/std"]), second.std())
    assert float(rows[1]["val_hidden/dead_share"]) == 0

    frame = callback.to_frame().set_index(["phase", "epoch", "name"])
    close(frame.loc[("train", 1, "hidden_grad"), "std"], second.std())
    assert len(frame) == 6
    with pytest.raises(OutfeedError, match="`logs` must be True or some of"):
        OutfeedCallback(queue, logs="median")


@one_backend
def test_the_table_tells_dead_units_from_healthy_zeros(capsys):
    queue = OutfeedQueue(statistics=True)
    model = keras.Sequential([keras.Input((2,)), Outfeed(queue, name="x")])
    for x in ([[0, 1], [0, 1]], [[0, 1], [1, 0]]):
        model.predict(np.array(x), verbose=0, callbacks=[OutfeedCallback(queue)])
    lines = [line.split()[-4:] for line in capsys.readouterr().out.splitlines()]
    assert lines[1:3] == [["zeros", "dead", "NaN", "inf"], ["50.0%", "50.0%", "0", "0"]]
    assert "dead" not in lines[4]


@one_backend
def test_a_queues_frame_has_a_row_per_step_and_name(monkeypatch):
    model = classifier()
    with tap(model, "hidden") as queue:
        fit(model, epochs=2)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pandas", None)
        with pytest.raises(ImportError, match="pip install pandas"):
            queue.to_frame()
    frame = queue.to_frame()
    assert (list(frame["step"]), list(frame["epoch"])) == ([0, 1, 2, 3, 4, 5], [0, 0, 0, 1, 1, 1])
    close(frame["mean"], [step["hidden"].mean() for step in replay(epochs=2)[0]])


def test_callbacks_may_share_a_queue_in_turn_but_not_in_one_run():
    model = classifier()
    with tap(model) as queue:
        callbacks = [OutfeedCallback(queue, name, verbose=False) for name in "ab"]
        with pytest.raises(OutfeedError, match="'a' and 'b' have the same queue"):
            fit(model, callbacks=callbacks)
        for callback in reversed(callbacks):
            fit(model, callbacks=[callback])
            assert callback.history["train"]["hidden"][0].size == len(X) * 4


@one_backend
def test_misuse():
    model = classifier()
    with tap(model) as queue:
        pass
    with pytest.raises(OutfeedError, match="`tap` that has ended"):
        fit(model, callbacks=[OutfeedCallback(queue)])
    with pytest.raises(TypeError, match="`sinks` must be sinks"):
        OutfeedCallback(queue, sinks="logs")
    with pytest.raises(TypeError, match=r"`outfeed_queue` must be.*Write `with tap"):
        OutfeedCallback(tap(model))
    with pytest.raises(TypeError, match="Sinks go by keyword"):
        OutfeedCallback(queue, [Diary()])
    with tap(model, phases="evaluate") as queue, pytest.raises(OutfeedError, match="Add 'train'"):
        fit(model, callbacks=[OutfeedCallback(queue, stop_on_nan=True)])

    model = classifier(steps_per_execution=3)
    with (
        tap(model, outfeed_mode=OutfeedMode.LAST) as queue,
        pytest.raises(OutfeedError, match="would name the wrong step"),
    ):
        fit(model, callbacks=[OutfeedCallback(queue, stop_on_nan=True)])
