"""A pass of our own must not rewind the generators that a prefetching thread draws from."""

import random
import threading
from contextlib import contextmanager
from functools import partial
from random import random as imported_random

import numpy as np
import pytest
import torch
from numpy.random import rand as imported_rand
from torch import nn
from torch.utils.checkpoint import checkpoint

from graph_logger import RecordingError, capture, compare, guard, log_graph
from graph_logger.recorder.generators import generators_kept
from graph_logger.recorder.side_effects import IS_REPLAYING, Unrepeatable
from graph_logger.trackers import folder

pytestmark = pytest.mark.quick


def seed():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def draw():
    return torch.rand(()).item(), random.random(), imported_random(), np.random.rand()


@contextmanager
def prefetcher(work=draw):
    """Gives its draws, and a function that has it draw once, which no replay takes for its own."""
    asked, answered, draws = threading.Event(), threading.Event(), []
    stop = threading.Event()

    def loop():
        while asked.wait() and not stop.is_set():
            asked.clear()
            draws.append(work())
            answered.set()

    def ask():
        answered.clear()
        asked.set()
        assert answered.wait(60)

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    try:
        ask()
        yield draws, ask
    finally:
        stop.set()
        asked.set()
        thread.join()


class Noisy(nn.Linear):
    def __init__(self, during=lambda: None):
        super().__init__(4, 4)
        self.during = during

    def forward(self, x):
        x = nn.functional.dropout(super().forward(x)) + sum(draw()) + imported_rand()
        self.during()
        return x + torch.randn_like(x)


@pytest.mark.parametrize("way", ["capture", "compare", "log_graph"])
def test_the_thread_draws_what_it_would_have_drawn(way, monkeypatch):
    model, x, write = Noisy(), torch.ones(2, 4), folder.write
    graph = capture(model, x)
    seed()
    with prefetcher() as (draws, ask):
        model.during = ask
        monkeypatch.setattr(folder, "write", lambda *args: (draw(), ask(), write(*args))[2])
        if way == "log_graph":
            log_graph(graph, ".")
        else:
            capture(model, x) if way == "capture" else compare(model, model, x)
        ask()
    seed()
    assert len(draws) > 2
    assert draws == [draw() for _ in draws]


def test_compare_gives_both_models_the_same_numbers_while_the_thread_draws():
    with prefetcher() as (_, ask):
        model = Noisy(ask)
        assert compare(model, model, torch.ones(2, 4)).warnings == ()


def test_a_replay_repeats_the_steps_draws_and_none_of_the_threads():
    model = Noisy()

    def run(wrap, ask_in_replay):
        seed()
        with prefetcher() as (draws, ask):

            @wrap
            def step(x):
                loss = checkpoint(model, x, use_reentrant=False).sum()
                if IS_REPLAYING.get():
                    ask()
                    assert loss == real
                (loss * x.log()).sum().backward()

            step(-torch.ones(2, 4))
            if not ask_in_replay:
                ask()
            ask()
        return step, draws[-1]

    seed()
    draw()
    real = model(-torch.ones(2, 4)).sum().detach()
    step, last = run(guard(model, strict=True), True)
    assert [finding.message for finding in step.failure.warnings] == ["NaN begins at log"]
    assert last == run(lambda step: step, False)[1]


def scipy_normal():
    return pytest.importorskip("scipy.stats").norm.rvs()


DRAWS = {
    "factories": lambda: [
        torch.rand(3),
        torch.randn(20),
        torch.randint(9, (3,)),
        torch.randperm(9),
    ],
    "likes": lambda: [torch.rand_like(torch.ones(3)), torch.randint_like(torch.ones(3), 2, 9)],
    "in_place": lambda: [torch.ones(3).normal_(), torch.ones(3).random_(2, 9).exponential_()],
    "from_tensors": lambda: [torch.poisson(torch.ones(9)), torch.multinomial(torch.ones(9), 3)],
    "dropout": lambda: [
        nn.Dropout()(torch.ones(9)),
        *torch.native_dropout(torch.ones(9), 0.5, True),
    ],
    "layers": lambda: nn.TransformerEncoderLayer(4, 2, 4)(nn.RReLU()(-torch.ones(3, 4))),
    "nested": lambda: nn.Dropout()(torch.nested.nested_tensor([torch.ones(9)])).unbind(),
    "named": lambda: torch.rand(3, generator=torch.default_generator),
    "seeded": lambda: [torch.manual_seed(5).initial_seed(), torch.rand(3)],
    "python": lambda: [random.sample(range(99), 3), random.gauss(), random.seed(4), draw()],
    "numpy": lambda: [np.random.sample(), np.random.seed(4), np.random.permutation(9)],
    "scipy": scipy_normal,
}


@pytest.mark.parametrize("kind", DRAWS)
def test_the_copies_give_the_numbers_of_the_real_generators_and_leave_those_alone(kind):
    DRAWS[kind]()
    seed()
    draw()
    expected = DRAWS[kind]()
    seed()
    with prefetcher() as (draws, _), generators_kept():
        result = DRAWS[kind]()
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    draws.append(draw())
    seed()
    assert draws == [draw(), draw()]


def test_a_draw_on_an_accelerator_is_refused_before_it_happens():
    with prefetcher(), generators_kept():
        assert torch.rand(1, device="meta").is_meta
        with pytest.raises(Unrepeatable, match="on an accelerator"):
            torch.rand(1, device="xla")


def test_the_functions_are_the_real_ones_afterwards():
    def functions():
        return random.random, imported_rand, np.random.mtrand._rand, torch.random.default_generator

    before = functions()
    with prefetcher():
        capture(Noisy(), torch.ones(4))
    assert list(map(id, functions())) == list(map(id, before))


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_generator_that_another_thread_holds_too_is_not_rewound(is_shared):
    model = Noisy()
    model.generator = np.random.default_rng(0)
    theirs = model.generator if is_shared else np.random.default_rng(0)
    with prefetcher(partial(np.random.Generator.random, theirs)):
        if is_shared:
            with pytest.raises(RecordingError, match="another thread holds too"):
                capture(model, torch.ones(4))
        else:
            assert capture(model, torch.ones(4)).warnings == ()
