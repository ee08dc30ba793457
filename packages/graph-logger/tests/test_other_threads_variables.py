"""A pass of our own must not undo what another thread writes, and must not write there itself."""

import heapq
import os
import sys
import threading
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import Lambda, failure_of
from torch import nn

from graph_logger import RecordingError, capture, guard
from graph_logger.recorder.side_effects import IN_OWN_PASS

pytestmark = pytest.mark.quick

LEVEL = 0


@contextmanager
def other_thread(work):
    """Gives a function that has the thread do its work, if a pass of our own calls it."""
    go, done = threading.Event(), threading.Event()
    started = threading.Event()

    def wait_and_work():
        started.set()
        go.wait()
        work()
        done.set()

    thread = threading.Thread(target=wait_and_work, daemon=True)
    thread.start()
    started.wait()
    try:
        yield lambda: IN_OWN_PASS.get() and (go.set(), done.wait(60))
    finally:
        go.set()
        thread.join()


@dataclass(slots=True)
class Slotted:
    count: int = 0


class Shared:
    def __init__(self):
        self.count, self.items, self.table = 0, [0], {"a": 0, "rows": [0]}
        self.counter, self.groups, self.recent = Counter(), defaultdict(list), deque([0])
        self.array, self.tensor, self.slotted = np.zeros(2), torch.zeros(2), Slotted()

    @property
    def listed(self):
        return self.items

    def values(self):
        held = self.count, self.items, self.table, self.counter, self.groups, self.recent
        return repr((held, self.array, self.tensor, self.slotted))


def attribute(shared):
    shared.count += 1


def slot(shared):
    shared.slotted.count += 1


def item(shared):
    shared.table["a"] = shared.table["a"] + 1


def alias(shared):
    rows = shared.table["rows"]
    rows += [1]


def local_names(shared):
    table, key = shared.table, "a"
    value = table[key] + 1
    table[key] = value


def generator(shared):
    def each(items):
        yield 1
        items.append(1)

    list(each(shared.items))


def part(shared):
    shared.items[:0] = [1]


def view(shared):
    first = shared.array[:1]
    first[0] += 1


def tensor(shared):
    shared.tensor += 1


WRITES = {
    **{each.__name__: each for each in (attribute, slot, item, alias, part, view, tensor)},
    "local_names": local_names,
    "generator": generator,
    "method": lambda shared: shared.recent.appendleft(1),
    "property": lambda shared: shared.listed.append(1),
    "nested": lambda shared: shared.table.get("rows").append(1),
    "brackets": lambda shared: (shared.items or []).append(1),
    "counter": lambda shared: shared.counter.update("a"),
    "default": lambda shared: shared.groups["a"].append(1),
    "setattr": lambda shared: setattr(shared, "count", shared.count + 1),
    "vars": lambda shared: vars(shared).update(count=shared.count + 1),
    "unbound": lambda shared: list.append(shared.items, 1),
    "reshaped": lambda shared: shared.array.reshape(-1).fill(shared.array[0] + 1),
    "iterated": lambda shared: next(reversed(shared.table.values())).append(1),
    "heap": lambda shared: heapq.heappush(shared.items, 1),
    "out": lambda shared: np.add(shared.array, 1, out=shared.array),
}


def after(write, times):
    shared = Shared()
    for _ in range(times):
        write(shared)
    return shared.values()


@pytest.mark.parametrize("kind", WRITES)
def test_the_threads_write_to_what_the_pass_reads_stands(kind):
    shared, write = Shared(), WRITES[kind]
    with other_thread(lambda: write(shared)) as ask:
        assert failure_of(lambda: (shared.values(), ask())) == "NaN begins at log"
    assert shared.values() == after(write, 1)

    with other_thread(lambda: write(shared)) as ask:
        capture(Lambda(lambda _, x: (ask(), x + 1)[1], shared=shared), torch.ones(1))
    assert shared.values() == after(write, 2)


@pytest.mark.parametrize("kind", WRITES)
def test_a_pass_that_would_write_there_too_is_refused_before_it_does(kind):
    shared, write = Shared(), WRITES[kind]
    with other_thread(lambda: write(shared)) as ask:
        assert "another thread uses too" in failure_of(lambda: (ask(), write(shared)))
    assert shared.values() == after(write, 2)

    model = Lambda(lambda self, _: write(self.shared), shared=shared)
    with other_thread(lambda: write(shared)), pytest.raises(RecordingError, match="uses too"):
        capture(model, torch.ones(1))
    assert shared.values() == after(write, 3)
    assert "graph_logger" not in getattr(sys.gettrace(), "__module__", "")


def test_globals_and_closures(monkeypatch):
    monkeypatch.setitem(globals(), "LEVEL", 0)
    count = 0

    def raise_level():
        global LEVEL
        LEVEL += 1

    def raise_count():
        nonlocal count
        try:
            count += 1
        finally:
            count += 10

    with other_thread(lambda: (raise_level(), raise_count())) as ask:
        assert failure_of(lambda: (LEVEL, count, ask())) == "NaN begins at log"
    with other_thread(raise_level):
        assert "changes `LEVEL`" in failure_of(raise_level)
    with other_thread(raise_count):
        assert "changes `count`" in failure_of(raise_count)
    assert (LEVEL, count) == (3, 33)


def test_a_shared_config_may_be_read_and_passed_around_while_the_steps_own_state_is_put_back():
    config = {"scale": 2, "sizes": [1], "options": SimpleNamespace(p=0.0)}
    state = {"config": config, "seen": []}

    def use(given):
        copied = dict(given)
        copied["scale"] *= given["scale"]
        copied[given["scale"]] = given
        state["seen"].append(given)
        state["last"] = given["options"].p

    with other_thread(lambda: (config["scale"], config["options"].p)):
        assert failure_of(lambda: use(config)) == "NaN begins at log"
    assert state["seen"] == [config]


def test_a_busy_thread_loses_no_count():
    count, stop, totals = 0, threading.Event(), []

    def work():
        nonlocal count
        own = 0
        while not stop.is_set():
            count += 1
            own += 1
            if own % 1000 == 0:
                stop.wait(0.0001)
        totals.append(own)

    def read():
        seen = {}
        for number in range(500):
            seen[number] = count

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        assert failure_of(read) == "NaN begins at log"
    finally:
        stop.set()
        thread.join()
    assert totals == [count]


def test_the_environment_and_the_settings(monkeypatch):
    monkeypatch.setenv("STAGE", "")

    def advance():
        os.environ["STAGE"] += "+"

    with other_thread(advance) as ask:
        assert failure_of(ask) == "NaN begins at log"
    with other_thread(advance):
        assert "another thread uses too" in failure_of(advance)
    assert os.environ["STAGE"] == "+++"
    with other_thread(lambda: torch.set_default_dtype(torch.float32)):
        assert "another thread changes settings" in failure_of(int)


def test_a_timer_that_has_not_yet_fired_counts():
    state, done = {"stop": False}, threading.Event()
    timer = threading.Timer(600, lambda: (state.update(stop=True), done.set()))
    go = threading.Event()
    timer.finished = SimpleNamespace(wait=go.wait, is_set=bool, set=bool)
    timer.start()
    while not go._cond._waiters:
        done.wait(0.001)
    assert failure_of(lambda: (state["stop"], IN_OWN_PASS.get() and (go.set(), done.wait(60))))
    timer.join()
    assert state == {"stop": True}


def test_the_models_mode_and_buffers():
    model = nn.Sequential(Lambda(lambda _, x: (waits[0](), x)[1]), nn.BatchNorm1d(2)).eval()
    x = torch.ones(2, 2)
    with other_thread(lambda: model[1].running_mean.add_(1)) as ask:
        waits = [ask]
        capture(model, x)
    assert model[1].running_mean.tolist() == [1, 1]
    with other_thread(model[0].train) as waits[0]:
        capture(model, x)
    assert model[0].training
    with other_thread(lambda: model(x)), pytest.raises(RecordingError, match="uses too"):
        capture(model.train(), x)
    assert model[1].num_batches_tracked == 1


def test_a_hook_and_a_parameter_that_the_thread_gives_the_model_stay():
    model, bias = nn.Linear(1, 1), nn.Parameter(torch.ones(1))
    weight = model.weight

    def edit():
        model.bias = bias
        model.register_forward_hook(print)

    with other_thread(edit) as ask:
        step = guard(model, strict=True)(lambda x: (model(x.log()).backward(), ask()))
        step(-torch.ones(1))
    assert step.failure.warnings[0].message == "NaN begins at log"
    assert (id(model.weight), id(model.bias)) == (id(weight), id(bias))
    assert list(model._forward_hooks.values()) == [print]


def test_a_model_that_another_thread_trains_is_refused():
    model, x = nn.Linear(1, 1), torch.ones(1)
    with (
        other_thread(lambda: model(x).backward()),
        pytest.raises(RecordingError, match="another thread trains the model"),
    ):
        capture(model, x)


def test_a_thread_that_waits_for_the_result_shares_nothing():
    model, losses = nn.Linear(1, 1), []

    @guard(model, strict=True)
    def step(x):
        loss = model(x.log())
        losses.append(loss.item())
        loss.backward()

    def run():
        while not future._condition._waiters:
            threading.Event().wait(0.001)
        step(-torch.ones(1))

    submitted = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: (submitted.wait(), run()))
        submitted.set()
        future.result()
    assert (step.failure.warnings[0].message, len(losses)) == ("NaN begins at log", 1)
