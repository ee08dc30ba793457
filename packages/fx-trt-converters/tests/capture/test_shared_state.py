"""State outside a model's attributes is refused, and what a model only logs is no state."""

import itertools
import logging
import time
import types

import pytest
import torch
from torch import nn

import fx_trt_converters as fx_trt

pytestmark = pytest.mark.quick
X = torch.arange(12.0).reshape(4, 3) + 1
STEPS = 0
SETTINGS = types.SimpleNamespace(step=0)
COUNTS = {"calls": 0}
TICKS = itertools.count()
MASKS = {}


def model_with(forward, **attributes):
    model = type("Model", (nn.Module,), {"forward": forward})()
    vars(model).update(attributes)
    return model


def in_a_global():
    global STEPS
    STEPS += 1
    return STEPS


def in_an_object():
    SETTINGS.step += 1
    return SETTINGS.step


def in_a_dict():
    COUNTS["calls"] += 1
    return COUNTS["calls"]


def closure():
    calls = 0

    def advance():
        nonlocal calls
        calls += 1
        return calls

    return advance


def generator():
    step = 0
    while True:
        yield (step := step + 1)


@pytest.mark.parametrize(
    "count", [in_a_global, in_an_object, in_a_dict, closure(), lambda: next(TICKS)]
)
def test_a_counter_in_a_helper(count):
    model = model_with(lambda m, x: x * 2 if count() > 999 else x + 0)
    with pytest.raises(fx_trt.TraceError, match="again in every call"):
        fx_trt.convert(model, (X,))


@pytest.mark.parametrize(
    "steps",
    [
        itertools.count(),
        iter(range(5000)),
        generator(),
        itertools.cycle(range(5000)),
        map(abs, range(5000)),
    ],
)
def test_a_counter_in_an_iterator(steps):
    model = model_with(lambda m, x: x * 2 if next(m.steps) > 999 else x + 0, steps=steps)
    with pytest.raises(fx_trt.TraceError, match="changes 'steps' when it runs, and again"):
        fx_trt.convert(model, (X,))


def counts_and_logs(m, x):
    m.calls += 1
    if m.calls % 100 == 0:
        logging.getLogger(__name__).debug("%d calls", m.calls)
    return x * 2


def keeps_its_attention(m, x):
    m.last_attention = (x @ x.T).softmax(-1)
    m.history.append(m.last_attention.detach())
    if len(m.history) > 50:
        m.history.pop(0)
    return m.last_attention @ x


def times_itself(m, x):
    start = time.perf_counter()
    result = x * 2
    m.stats["seconds"] += time.perf_counter() - start
    m.mean = 0.9 * m.mean + 0.1 * result.mean()
    return result


def caches_a_mask(m, x):
    if len(x) not in MASKS:
        MASKS[len(x)] = [[float(j <= i) for j in range(len(x))] for i in range(len(x))]
    if m.table is None:
        m.table = torch.arange(3.0).cos()
    return torch.tensor(MASKS[len(x)]) @ x * m.table


@pytest.mark.parametrize(
    "forward", [counts_and_logs, keeps_its_attention, times_itself, caches_a_mask]
)
def test_logs_and_caches_are_no_state(forward):
    model = model_with(forward, calls=0, history=[], stats={"seconds": 0.0}, mean=0, table=None)
    network = fx_trt.convert(model, (X,))
    assert (model.calls, model.history, model.stats, model.mean) == (0, [], {"seconds": 0}, 0)
    torch.testing.assert_close(network.evaluate(-X), model(-X))


def test_a_hook_that_collects_features_is_no_state():
    model, features = nn.Linear(3, 2).eval(), []
    model.register_forward_hook(lambda module, inputs, result: features.append(result))
    torch.testing.assert_close(fx_trt.convert(model, (X,)).evaluate(-X), model(-X))


def test_a_counter_that_one_module_advances_and_another_reads():
    def outer(m, x):
        m.inner.calls += 1
        return m.inner(x)

    model = model_with(outer)
    model.inner = model_with(lambda m, x: x * 2 if m.calls > 999 else x + 0, calls=0)
    with pytest.raises(fx_trt.TraceError, match=r"'inner\.calls' when it runs, and again"):
        fx_trt.convert(model, (X,))


class Warmup:
    def __init__(self):
        self.calls = 0

    def __bool__(self):
        return self.calls > 999


def through_a_special_method(m, x):
    m.warmup.calls += 1
    return x * 2 if m.warmup else x + 0


def through_the_whole_dict(m, x):
    m.counts["seen"] += 1
    return x * 2 if max(m.counts.values()) > 999 else x + 0


def through_another_name(m, x):
    m.log.append(1)
    return x * 2 if len(m.memory) > 999 else x + 0


def through_a_condition(m, x):
    m.calls += 1
    if (calls := m.calls) == 5:
        print(calls)
    return x * 2 if calls > 999 else x + 0


@pytest.mark.parametrize(
    "forward",
    [through_a_special_method, through_the_whole_dict, through_another_name, through_a_condition],
)
def test_a_counter_that_is_read_indirectly(forward):
    log = []
    model = model_with(forward, warmup=Warmup(), counts={"seen": 0}, log=log, memory=log, calls=0)
    with pytest.raises(fx_trt.TraceError, match="again in every call"):
        fx_trt.convert(model, (X,))
