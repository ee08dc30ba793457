import ast
import contextlib
import gc
import json
import math
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from outfeed_layers import NpzSink, OutfeedError, Record, Statistics, read_npz

from ..support import one_backend

pytestmark = one_backend
FROZEN = Path(__file__).parents[1] / "frozen" / "shards-1"


def frozen_records():
    values = {
        "block/dense": np.array([[1.5, -2], [np.inf, 0]], "float32"),
        "half": np.array([1, 0.5], ml_dtypes.bfloat16),
        "größe": np.array(7),
        "block/dense_grad": np.array([0.25], "float16"),
    }
    summaries = {"a": Statistics.of([[0, 2.0]]), "b": Statistics.of([math.nan])}
    return [
        Record(values, step=0, phase="train", gradients=["block/dense_grad"], loss_scale=8.0),
        Record(summaries, step=5, phase="evaluate"),
    ]


def contents(records):
    def exact(value):
        if isinstance(value, Statistics):
            return repr(value)
        return value.dtype.name, value.shape, value.tobytes()

    return [
        (
            r.step,
            r.epoch,
            r.phase,
            r.gradients,
            r.loss_scale,
            [(name, exact(r[name])) for name in r],
        )
        for r in records
    ]


def write(directory, records, **options):
    with NpzSink(directory, **options) as sink:
        for record in records:
            sink.write(record)


@pytest.mark.quick
def test_the_frozen_shards_open():
    assert contents(read_npz(FROZEN)) == contents(frozen_records())


def detailed_record():
    """The record in `frozen/shards-2`."""
    values = {"relu": Statistics.of([[0, 1.0], [0, 3.0]]), "x": np.arange(3, dtype="int32")}
    return Record(values, step=7, phase="train", epoch=2)


@pytest.mark.quick
def test_epochs_histograms_and_activity_come_back(tmp_path):
    write(tmp_path, [detailed_record()])
    for folder in (tmp_path, FROZEN.with_name("shards-2")):
        (record,) = read_npz(folder)
        assert contents([record]) == contents([detailed_record()])
        assert record["relu"].activity.tolist() == [0, 1]
        assert [record["relu"].histogram[at] for at in (0, 10, 31)] == [0.5, 0.25, 0.25]


@pytest.mark.quick
def test_the_frozen_shards_of_an_incomplete_run_say_what_they_lack():
    folder = FROZEN.with_name("shards-3")
    with pytest.raises(OutfeedError, match=r"incomplete\. Two steps went unrecorded\."):
        read_npz(folder)
    (record,) = read_npz(folder, allow_gaps=True)
    assert contents([record]) == contents([detailed_record()])
    assert record.left_out == ("The layer 'cell' runs in a loop.",)


def test_statistics_of_the_first_format_have_no_details_and_still_merge():
    old = list(read_npz(FROZEN))[1]["a"]
    merged = Statistics.merge([old, [[0, 4.0]]])
    assert (merged.mean, merged.histogram, merged.unit_nonzeros) == (1.5, (), ())


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Files left open.
def test_an_interrupt_at_any_line_stores_nothing_twice(tmp_path):
    def interrupted_at(line, folder):
        lines = iter(range(line))

        def trace(frame, event, argument):
            watched = frame.f_code.co_name in ("flush", "_try_number", "write_shard", "write_array")
            if event == "line" and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace if watched else None

        with NpzSink(folder) as sink:
            sink.write(Record({"a": np.ones(2)}, step=0, phase="call"))
            before = sys.gettrace()
            sys.settrace(trace)
            try:
                sink.flush()
            except KeyboardInterrupt:
                return True
            finally:
                sys.settrace(before)
        return False

    line = 0
    while interrupted_at(line, folder := tmp_path / str(line)):
        assert [path.suffix for path in folder.iterdir()] == [".npz"]
        assert len(list(read_npz(folder))) == 1
        line += 1
    gc.collect()
    assert line > 20


def test_an_unwritable_folder_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"NpzSink cannot write to .*file.records"):
        NpzSink(tmp_path / "file" / "records")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, where not even root can write")
def test_a_folder_that_exists_but_takes_no_files_is_refused_at_once():
    with pytest.raises(OSError, match="NpzSink cannot write to /proc"):
        NpzSink("/proc")


def test_the_folder_is_listed_once_however_many_shards_follow(tmp_path, monkeypatch):
    first, second = NpzSink(tmp_path, shard_bytes=1), NpzSink(tmp_path, shard_bytes=1)
    with monkeypatch.context() as patch:
        patch.delattr(Path, "iterdir")
        for step, sink in enumerate([first, first, second, first]):
            sink.write(Record({"a": 1}, step=step, phase="call"))
    assert [record.step for record in read_npz(tmp_path)] == [0, 1, 2, 3]


def test_a_second_run_adds_shards(tmp_path):
    write(tmp_path / "new", frozen_records(), shard_bytes=1)
    write(tmp_path / "new", frozen_records())
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == [
        f"shard-00000{number}.npz" for number in range(3)
    ]
    assert contents(read_npz(tmp_path / "new")) == contents(frozen_records() * 2)
    assert contents(read_npz(tmp_path / "new/shard-000001.npz")) == contents(frozen_records()[1:])


VALUES = arrays(st.sampled_from(["float16", "float64", "int8", "bool"]), array_shapes(min_dims=0))


@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=3), min_size=1, max_size=4))
def test_any_names_and_values_come_back(steps):
    records = [Record(values, step=step, phase="call") for step, values in enumerate(steps)]
    with tempfile.TemporaryDirectory() as directory:
        write(directory, records, shard_bytes=600)
        assert contents(read_npz(directory)) == contents(records)


def test_a_failed_write_leaves_no_file(tmp_path):
    with pytest.raises(ValueError, match="allow_pickle"):
        write(tmp_path, [Record({"a": np.array([None])}, step=0, phase="call")])
    assert not list(tmp_path.iterdir())


def test_the_leftover_of_a_crash_is_passed_over(tmp_path):
    (tmp_path / ".shard-000000.npz.part").write_bytes(b"PK")
    write(tmp_path, frozen_records())
    assert contents(read_npz(tmp_path)) == contents(frozen_records())


def test_shards_with_the_same_number_are_all_read(tmp_path):
    write(tmp_path, frozen_records(), shard_bytes=1)
    (tmp_path / "shard-000001.npz").rename(tmp_path / "shard-1.NPZ")
    write(tmp_path / "other", frozen_records()[:1])
    (tmp_path / "other/shard-000000.npz").rename(tmp_path / "shard-01.npz")
    assert [record.step for record in read_npz(tmp_path)] == [0, 0, 5]


def test_a_damaged_shape_does_not_give_a_shorter_array(tmp_path):
    write(tmp_path, [Record({"a": np.ones((900, 50))}, step=0, phase="call")])
    path = tmp_path / "shard-000000.npz"
    path.write_bytes(path.read_bytes().replace(b"(900, 50)", b"(100, 50)"))
    with pytest.raises(OutfeedError, match="is damaged"):
        list(read_npz(path))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_damaged_byte_is_refused_or_harmless(tmp_path, save):
    path, expected = tmp_path / "shard.npz", contents(frozen_records())
    with np.load(FROZEN / "shard-000000.npz") as arrays:
        save(path, **arrays)
    whole = path.read_bytes()
    assert contents(read_npz(path)) == expected
    for place in range(0, len(whole), 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        with contextlib.suppress(OutfeedError):
            assert contents(read_npz(path)) == expected


def test_what_is_not_a_recording_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        read_npz(tmp_path / "nowhere")
    with pytest.raises(OutfeedError, match="holds no shard"):
        read_npz(tmp_path)

    path = tmp_path / "shard-000000.npz"
    whole = (FROZEN / path.name).read_bytes()
    for damaged in (b"", b"text", whole[: len(whole) // 2], whole[:200] + whole[300:]):
        path.write_bytes(damaged)
        with pytest.raises(OutfeedError, match=r"shard-000000\.npz is damaged"):
            list(read_npz(tmp_path))

    np.savez(path, x=[1])
    with pytest.raises(OutfeedError, match="not written by `NpzSink`"):
        list(read_npz(path))
    np.savez(path, outfeed_index=np.frombuffer(json.dumps({"format": 4}).encode(), "uint8"))
    with pytest.raises(OutfeedError, match=r"format 4.*Upgrade"):
        list(read_npz(path))
    np.savez(path, outfeed_index=np.array([{}]))
    with pytest.raises(OutfeedError, match="allow_pickle=False"):
        list(read_npz(path))


def test_a_garbage_collection_that_parses_python_does_not_break_the_reader(tmp_path):
    with NpzSink(tmp_path) as sink:
        sink.write(Record({"loss": np.ones((2, 3))}, step=0, phase="train"))
    parsed = []

    def parse_once(phase, info):
        if not parsed and sys._getframe(1).f_code is ast.parse.__code__:
            parsed.append(ast.parse("1"))

    thresholds = gc.get_threshold()
    gc.callbacks.append(parse_once)
    gc.set_threshold(5)
    try:
        (record,) = read_npz(tmp_path)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(parse_once)
    assert record["loss"].tolist() == [[1, 1, 1]] * 2
