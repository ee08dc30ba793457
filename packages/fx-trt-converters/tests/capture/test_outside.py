"""A result that depends on the clock, a file or a random draw is refused. Timing and logs pass."""

import contextlib
import cProfile
import datetime
import functools
import json
import logging
import random
import sys
import time
from time import monotonic

import numpy as np
import pytest
import torch
from torch import nn

import fx_trt_converters as fx_trt

pytestmark = pytest.mark.quick
X = torch.arange(12.0).reshape(4, 3) + 1
LOG = logging.getLogger(__name__)


@pytest.fixture
def model_with(tmp_path):
    (tmp_path / "gain.json").write_text("2.0")
    np.save(tmp_path / "gain.npy", np.float32([2]))

    def make(forward):
        model = type("Model", (nn.Module,), {"forward": forward})().eval()
        vars(model).update(folder=tmp_path, table=None, times=[], layers=[torch.sin, torch.cos])
        return model

    return make


def year():
    today = datetime.date.today()
    return today.year


def by_the_year(m, x):
    return x * year()


def after_a_date(m, x):
    if time.time() > 1e11:
        x = x * 2
    return x + 1


def until_a_deadline(m, x):
    deadline = monotonic() + 1e6
    for layer in m.layers:
        x = layer(x)
        if monotonic() > deadline:
            break
    return x


def in_place(m, x):
    y = x + 1
    y.mul_(datetime.datetime.now().year)
    return y


def remember_the_year(self):
    self.year = time.localtime().tm_year


def through_an_attribute(self, x):
    remember_the_year(self)
    return x * self.year


def from_json(m, x):
    with (m.folder / "gain.json").open() as file:
        gain = json.load(file)
    return x * gain


def from_numpy(m, x):
    return x * torch.from_numpy(np.load(m.folder / "gain.npy"))


def in_compiled_code(m, x):
    return x * torch.from_numpy(np.fromfile(m.folder / "gain.npy", np.uint8)[:1])


class Settings:
    @property
    def year(self):
        return year()


def through_a_property(m, x):
    settings = Settings()
    return x * settings.year


def scaled(x, unused=None, factor=1):
    return x * factor


def through_a_helper(m, x):
    return scaled(x, factor=year())


def with_the_year(x):
    return x + 1, year()


def through_a_tuple(m, x):
    y, factor = with_the_year(x)
    return y * factor


def overwritten_in_a_branch(m, x):
    factor = year()
    if m.training:
        factor = 1
    return x * factor


def in_a_later_turn(m, x):
    factor = 1
    for layer in m.layers:
        x = layer(x) * factor
        factor = year()
    return x


def through_a_closure(m, x):
    def scale(y):
        return y * factor

    factor = year()
    return scale(x)


def by_a_flag_file(m, x):
    return x * 2 if (m.folder / "flag").exists() else x + 1


@pytest.mark.parametrize(
    ("forward", "source"),
    [
        *((f, "the clock") for f in (by_the_year, after_a_date, until_a_deadline, in_place)),
        *((f, "the clock") for f in (through_an_attribute, through_a_property, through_a_helper)),
        *((f, "the clock") for f in (through_a_tuple, through_a_closure)),
        *((f, "the clock") for f in (overwritten_in_a_branch, in_a_later_turn)),
        *((f, "a file") for f in (from_json, from_numpy, by_a_flag_file, in_compiled_code)),
    ],
)
def test_a_read_that_reaches_the_result(model_with, forward, source):
    with pytest.raises(fx_trt.TraceError, match=rf"reads {source} at .*test_outside\.py:\d+"):
        fx_trt.convert(model_with(forward), (X,))


def test_check_and_compile_refuse_it_in_a_submodule(model_with):
    model = nn.Sequential(model_with(by_the_year), nn.ReLU()).eval()
    for call in (fx_trt.check, functools.partial(fx_trt.compile, runtime="reference")):
        with pytest.raises(fx_trt.TraceError, match="reads the clock"):
            call(model, (X,))


def timed(function):
    @functools.wraps(function)
    def wrapper(*args):
        start = time.perf_counter()
        result = function(*args)
        if (seconds := time.perf_counter() - start) > 1:
            LOG.warning("%s took %f s", function, seconds)
        return result

    return wrapper


@timed
def decorated(m, x):
    return x * 2


@contextlib.contextmanager
def stopwatch(times):
    start = time.time()
    yield
    times.append(time.time() - start)


def in_a_block(m, x):
    with stopwatch([]):
        y = x * 2
    return y


class Progress:
    def __init__(self, items):
        self.items = items
        self.layers = self.shown = time.time()

    def __iter__(self):
        for item in self.items:
            yield item
            if time.time() - self.shown > 0.1:
                self.update()

    def update(self):
        LOG.info("Still running")

    def add(self, count):
        return time.time() - self.shown > count


def with_a_progress_bar(self, x):
    for layer in Progress(self.layers):
        x = layer(x)
    return x


def advances_a_progress_bar(m, x):
    bar = Progress([torch.sin, torch.cos])
    bar.add(1)
    return bar.items[0](x)


def with_its_duration(function, x):
    start = time.perf_counter()
    return function(x), time.perf_counter() - start


def unpacks_a_duration(m, x):
    y, seconds = with_its_duration(torch.sin, x)
    LOG.info("It took %f s.", seconds)
    return y


def finish(x, start):
    LOG.info("It took %f s.", time.time() - start)
    return x + 1


def passes_the_start_on(m, x):
    start = time.time()
    return finish(x * 2, start)


def uses_a_name_again(m, x):
    t = time.time()
    x = torch.cat([x[t : t + 1] for t in range(2)])
    LOG.info("It took %f s.", time.time() - t)
    b, t = x.shape
    return x.view(t, b)


def with_a_timeout(m, x):
    start = monotonic()
    for layer in m.layers:
        x = layer(x)
        if monotonic() - start > 1e6:
            raise TimeoutError
    return x


def writes_a_log(m, x):
    with (m.folder / "log.txt").open("a") as file:
        y = x * 2
        file.write(f"{datetime.datetime.now()} {y.shape}\n")
    LOG.error("The gain is %s.", (m.folder / "gain.json").read_text())
    return y


def loads_once(m, x):
    if m.table is None:
        m.table = torch.from_numpy(np.load(m.folder / "gain.npy"))
    return x * m.table


def imports_late(m, x):
    sys.modules.pop("colorsys", None)
    import colorsys

    return x * colorsys.ONE_THIRD


def drops_layers_in_training(m, x):
    for layer in m.layers:
        draw = random.random()
        if not (m.training and draw < 0.5):
            x = layer(x)
    return x


@pytest.mark.parametrize(
    "forward",
    [
        decorated,
        in_a_block,
        with_a_progress_bar,
        advances_a_progress_bar,
        unpacks_a_duration,
        passes_the_start_on,
        uses_a_name_again,
        with_a_timeout,
        writes_a_log,
        loads_once,
        imports_late,
        drops_layers_in_training,
    ],
)
def test_a_read_that_does_not(model_with, forward):
    model = model_with(forward)
    torch.testing.assert_close(fx_trt.convert(model, (X,)).evaluate(-X), model(-X))


def test_a_hook_that_times_a_layer(model_with):
    model, times = model_with(lambda m, x: m.inner(x)), []
    model.inner = nn.ReLU().eval()
    model.inner.register_forward_hook(lambda *_: times.append(time.time()))
    torch.testing.assert_close(fx_trt.convert(model, (X,)).evaluate(-X), model(-X))


@pytest.mark.parametrize("generator", [random, np.random])
def test_a_random_branch(model_with, generator):
    generator.seed(0)
    model = model_with(lambda m, x: x * 2 if generator.random() < 0.2 else x + 1)
    with pytest.raises(fx_trt.TraceError, match="draws random numbers"):
        fx_trt.convert(model, (X,))


@pytest.mark.parametrize("kind", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_branch_on_a_generator_of_its_own(model_with, kind):
    model = model_with(lambda m, x: x * 2 if m.generator.random() < 0.2 else x + 1)
    model.generator = kind(0)
    with pytest.raises(fx_trt.TraceError, match="draws random numbers"):
        fx_trt.convert(model, (X,))


def test_a_model_that_draws_nothing_is_not_probed(model_with, capsys):
    model = model_with(lambda m, x: print("called") or x + len([m.generator]))
    model.generator = np.random.default_rng(0)
    before = random.getstate()
    fx_trt.convert(model, (X,))
    assert capsys.readouterr().out.count("called") < 10
    assert random.getstate() == before


def test_a_compiled_profiler_keeps_its_hook(model_with):
    with torch.profiler.profile(with_stack=True):
        hook = sys.getprofile()
        with pytest.raises(fx_trt.TraceError, match="reads the clock"):
            fx_trt.convert(model_with(by_the_year), (X,))
        assert sys.getprofile() is hook


def test_a_profiler_goes_on(model_with):
    with cProfile.Profile() as profile:
        fx_trt.convert(model_with(decorated), (X,))
        year()
    assert year.__code__ in [entry.code for entry in profile.getstats()]
