"""A run with a replay in it ends exactly as the same run does unwatched."""

import atexit
import contextvars
import gc
import hashlib
import importlib
import itertools
import logging
import multiprocessing
import os
import queue
import random
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import MutableMapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import huggingface_support
import lightning
import numpy as np
import pytest
import torch
import torchmetrics
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from lightning_support import batches, trainer
from support import Lambda, failure_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.tensorboard import SummaryWriter

from graph_logger import GraphLogger, RecordingError, capture, guard, huggingface, record
from graph_logger.recorder import objects
from graph_logger.recorder.side_effects import IS_REPLAYING

HISTORY = []
COUNT = 0


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def watched_and_plain(run):
    """The failure of `run(guard)`, whose other results must be those of an unguarded run."""
    results = []
    for decorate in (lambda model: guard(model, strict=True), lambda _: lambda step: step):
        torch.manual_seed(0)
        results.append(run(decorate))
    same(results[0][1:], results[1][1:])
    return results[0][0].failure


def remember(value):
    global COUNT
    COUNT += 1
    HISTORY.append(value)


@pytest.mark.quick
def test_state_outside_the_model():
    def run(decorate):
        class Meter:
            instances = 0

        HISTORY.clear()
        first = COUNT
        model, teacher = nn.Linear(4, 1), nn.BatchNorm1d(4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        metric, kept = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        totals, generator, calls = SimpleNamespace(rows=0), torch.Generator(), 0

        @decorate(model)
        def step(x, shift):
            nonlocal calls
            calls += 1
            Meter.instances += 1
            totals.rows += len(x)
            optimizer.param_groups[0]["lr"] *= 0.5
            metric(x.mean())
            kept.update(x)
            remember(torch.rand(1, generator=generator))
            (model(teacher(x)) + shift).log().sum().backward()
            (model.bias * 0 + shift).sqrt().sum().backward()
            optimizer.step()

        for shift in (9, -9, 9):
            step(torch.rand(3, 4), shift)
        counts = (calls, Meter.instances, totals.rows, COUNT - first, metric.update_count)
        metrics = (metric.compute(), kept.compute(), teacher.state_dict())
        return step, counts, metrics, list(HISTORY), optimizer.param_groups[0]["lr"]

    assert watched_and_plain(run).warnings[0].message == "NaN begins at log"


@pytest.mark.quick
def test_logs_and_files_are_written_once():
    model = nn.Linear(4, 1)
    with SummaryWriter("board") as writer, Path("open.txt").open("w") as log:

        @guard(model, strict=True)
        def step(x):
            loss = model(x.log()).sum()
            writer.add_scalar("loss", loss.item())
            print("row", file=log)
            with Path("appended.txt").open("a") as file:
                file.write("row\n")
            torch.save(len(HISTORY), "count.pt")
            HISTORY.append(0)
            loss.backward()

        HISTORY.clear()
        step(-torch.ones(4))
    assert step.failure.warnings[0].message == "NaN begins at log"
    assert len(EventAccumulator("board").Reload().Scalars("loss")) == 1
    assert Path("open.txt").read_text() == Path("appended.txt").read_text() == "row\n"
    assert torch.load("count.pt") == 0


@pytest.mark.quick
def test_a_step_that_rewrites_a_file_is_not_replayed():
    model, texts = nn.Linear(4, 1), ["second", "first"]

    @guard(model, strict=True)
    def step(x):
        Path("state.txt").write_text(texts.pop())
        model(x.log()).sum().backward()

    step(-torch.ones(4))
    assert (Path("state.txt").read_text(), texts) == ("first", ["second"])
    assert "not replayed, because the step writes" in step.failure.warnings[0].message


@pytest.mark.quick
@pytest.mark.parametrize("holder", [lambda it: [it], lambda it: (it,), lambda it: {0: it}])
def test_no_iterator_loses_an_item(holder):
    model, numbers = nn.Linear(4, 1), (number for number in itertools.count())
    held = holder(numbers)
    step = guard(model, strict=True)(lambda x: model(x.log() + next(held[0])).sum().backward())
    step(-torch.ones(4))
    assert (held[0], next(numbers)) == (numbers, 1)
    assert "fetches data from an iterator" in step.failure.warnings[0].message


@pytest.mark.quick
def test_a_step_that_draws_its_own_batch_is_replayed():
    model, data = nn.Linear(1, 1), torch.arange(-1.0, 20)
    step = guard(model, strict=True)(lambda: model(data[torch.randint(21, (1,))].sqrt()).backward())
    torch.manual_seed(0)
    while step.failure is None:
        step()
    assert step.failure.warnings[0].message == "NaN begins at sqrt"


@pytest.mark.quick
def test_two_guards_on_one_step_whose_second_backward_pass_is_still_to_come():
    def run(decorate):
        maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizers = [torch.optim.Adam(each.parameters()) for each in (critic, maker)]
        scale = torch.ones(4)

        @decorate(critic)
        @decorate(maker)
        def step(x):
            fake = maker(x) * scale.mul_(0.9)
            (critic(fake.detach()) * 0).sqrt().sum().backward()
            optimizers[0].step()
            fake.sum().backward()
            optimizers[1].step()

        step(torch.rand(3, 4))
        return step, maker.state_dict(), scale

    assert "backward pass of sqrt" in watched_and_plain(run).warnings[0].message


def test_accelerates_accumulation_keeps_its_phase():
    def run(decorate):
        accelerator = Accelerator(gradient_accumulation_steps=3, cpu=True)
        model = nn.Linear(4, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        phases = []

        @decorate(model)
        def step(x):
            with accelerator.accumulate(model):
                accelerator.backward(model(x.log()).sum())
                optimizer.step()
                optimizer.zero_grad()

        for number in range(6):
            step(torch.ones(4) - 2 * (number == 1))
            phases.append(accelerator.sync_gradients)
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        return step, phases

    assert watched_and_plain(run).warnings[0].message == "NaN begins at log"


class Gan(lightning.LightningModule):
    def __init__(self, bad):
        super().__init__()
        self.automatic_optimization = False
        self.maker = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.critic = nn.utils.spectral_norm(nn.Linear(4, 1))
        self.score = torchmetrics.MeanMetric()
        self.bad = bad

    def training_step(self, batch, batch_idx):
        fake = self.maker(torch.randn(6, 4))
        self.score(batch[0].mean())
        remember(batch_idx)
        for turn, optimizer in enumerate(self.optimizers()):
            self.toggle_optimizer(optimizer)
            h = self.critic(fake if turn else fake.detach())
            optimizer.zero_grad()
            self.manual_backward((h - h.detach() + ((batch_idx, turn) != self.bad)).sqrt().sum())
            optimizer.step()
            self.untoggle_optimizer(optimizer)
            self.lr_schedulers()[turn].step()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(each.parameters()) for each in (self.critic, self.maker)]
        return optimizers, [torch.optim.lr_scheduler.StepLR(each, 1) for each in optimizers]


@pytest.mark.parametrize("turn", [0, 1])
@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_manual_optimization_with_two_optimizers(turn, precision):
    def run(*callbacks):
        torch.manual_seed(0)
        HISTORY.clear()
        model, fit = Gan((2, turn)), trainer(*callbacks, precision=precision)
        fit.fit(model, batches())
        rates = [each.param_groups[0]["lr"] for each in fit.optimizers]
        counts = (fit.global_step, list(HISTORY), model.score.compute(), rates)
        return model.state_dict(), torch.get_rng_state(), counts

    callback = GraphLogger(strict=True)
    same(run(callback), run())
    assert "backward pass of sqrt" in callback.failure.warnings[0].message


def test_an_exception_inside_the_optimizer_of_the_hugging_face_trainer():
    callback = huggingface.GraphLogger(strict=True)
    run = huggingface_support.trainer(callback)
    run.model.bert.embeddings.word_embeddings.sparse = True
    run.args.max_grad_norm = 0
    run._get_grad_norm = lambda *_, **__: None
    with pytest.raises(RuntimeError, match="sparse"):
        run.train()
    assert callback.failure.occasion == "step 0"
    assert "inside AdamW's step" in callback.failure.warnings[0].message


@pytest.mark.quick
def test_the_watch_leaves_a_mapping_of_the_users_own_class_alone():
    class Batch(MutableMapping):
        def __init__(self, **items):
            self.held = items

        def __getitem__(self, key):
            return self.held[key]

        def __setitem__(self, key, value):
            self.held[key] = value

        def __delitem__(self, key):
            del self.held[key]

        def __iter__(self):
            return iter(self.held)

        def __len__(self):
            return len(self.held)

    model, x = nn.Linear(4, 1), torch.ones(4, requires_grad=True)
    guard(model, strict=True)(lambda batch: model(batch["x"]).backward())(Batch(x=x))
    same(x.grad, model.weight[0])


@pytest.mark.quick
def test_nothing_is_printed_or_logged_twice(capsys, caplog):
    def report(errors=sys.stderr):
        print("out")
        print("err", file=errors)
        logging.getLogger("mine").warning("logged")

    assert failure_of(report) == "NaN begins at log"
    out, err = capsys.readouterr()
    assert (out, err.count("err\n"), caplog.messages.count("logged")) == ("out\n", 1, 1)


LIBRARY = """
count, calls = 0, {"names": []}

class Registry:
    total = 0

def note():
    global count
    count += 1
    calls["names"].append(count)
    Registry.total += 1
"""


@pytest.mark.quick
def test_the_globals_of_an_installed_library(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "tally.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    assert failure_of(lambda: importlib.import_module("tally").note()) == "NaN begins at log"
    tally = sys.modules.pop("tally")
    assert (tally.count, tally.calls, tally.Registry.total) == (1, {"names": [1]}, 1)


@pytest.mark.quick
def test_state_at_any_depth_and_in_long_lists_and_data_sets():
    class Rows(torch.utils.data.Dataset):
        def __init__(self):
            self.visits = [{"count": 0} for _ in range(12_000)]

    rows, flags = Rows(), bytearray(1)
    chain = innermost = SimpleNamespace(count=0)
    for _ in range(30):
        chain = SimpleNamespace(inner=chain)

    def visit(link):
        while hasattr(link, "inner"):
            link = link.inner
        link.count += 1

    def visit_all():
        visit(chain)
        rows.visits[-1]["count"] += 1
        flags[0] += 1

    assert failure_of(visit_all) == "NaN begins at log"
    capture(Lambda(lambda m, x: visit(m.chain), chain=chain), torch.ones(1))
    assert (innermost.count, rows.visits[-1]["count"], flags[0]) == (1, 1, 1)


@pytest.mark.quick
def test_arrays_that_are_too_large_to_copy(monkeypatch):
    monkeypatch.setattr(objects, "_MAX_COPIED_BYTES", 0)
    table = np.zeros(8)
    view, borrowed = table[2:], torch.zeros(2).numpy()
    assert failure_of(lambda: (view.sum(), table.sum(), borrowed.__iadd__(1))).endswith("at log")
    assert "too large to copy" in failure_of(lambda: (table.sum(), view.__iadd__(1)))
    with pytest.raises(RecordingError, match="too large to copy"):
        capture(Lambda(lambda m, x: m.table.fill(5), table=table), torch.ones(1))
    assert (table.sum(), borrowed.sum()) == (6, 2)
    assert [each.flags.writeable for each in (table, view, borrowed)] == [True] * 3


@pytest.mark.quick
def test_a_step_that_hands_work_to_a_thread_or_a_process_is_not_replayed():
    class Worker:
        def __init__(self):
            self.done = 0
            self.thread = threading.Thread(target=stop.wait, daemon=True)
            self.thread.start()

        def work(self):
            self.done += 1

    stop, done = threading.Event(), []
    worker = Worker()
    with ThreadPoolExecutor(1) as pool:
        for extra in (
            lambda: worker.work(),
            lambda: pool.submit(done.append, 1).result(),
            lambda: subprocess.run([sys.executable, "-S", "-c", ""], check=True),
        ):
            assert "hands work to another thread or process" in failure_of(extra)
    stop.set()
    assert (worker.done, done) == (1, [1])


@pytest.mark.quick
def test_nothing_is_sent_or_stored_twice():
    ours, theirs = socket.socketpair()
    database = sqlite3.connect(":memory:")
    database.execute("create table losses (value)")
    with ours, theirs:
        assert "network connection" in failure_of(lambda: ours.sendall(b"1"))
        assert theirs.recv(8) == b"1"
    assert "database" in failure_of(lambda: database.execute("insert into losses values (1)"))
    assert database.execute("select count(*) from losses").fetchone() == (1,)
    database.close()


def test_a_table_of_pandas_is_read_again_but_not_written_again():
    pandas = pytest.importorskip("pandas", reason="it comes with MLflow, which is not installed")
    table = pandas.DataFrame({"count": [0.0]})

    def count():
        table.loc[0, "count"] += 1

    assert failure_of(lambda: table.loc[0, "count"] + table["count"].mean()) == "NaN begins at log"
    assert "writes to a table of pandas" in failure_of(count)
    assert table["count"].tolist() == [1]


@pytest.mark.quick
def test_an_index_of_faiss_is_not_added_to_again():
    faiss = pytest.importorskip("faiss", reason="faiss is not installed")
    index = faiss.IndexFlatL2(4)
    message = failure_of(lambda: index.add(torch.ones(3, 4).numpy()))
    assert "compiled code of faiss" in message
    assert index.ntotal == 3


def test_an_hdf5_file_is_not_written_again(tmp_path):
    h5py = pytest.importorskip("h5py", reason="it comes with Keras, which is not installed")
    with h5py.File(tmp_path / "counts.h5", "w") as file:
        counts = file.create_dataset("counts", data=[0])

        def count():
            counts[0] += 1

        assert "compiled code of h5py" in failure_of(count)
        assert counts[0] == 1


def test_a_compiled_object_ends_a_replay_only_if_it_is_used():
    xxhash = pytest.importorskip("xxhash", reason="xxhash is not installed")
    digests = {"seen": xxhash.xxh64()}
    assert failure_of(lambda: len(digests)) == "NaN begins at log"
    assert "compiled code of xxhash" in failure_of(lambda: digests["seen"].update(b"a"))
    assert digests["seen"].digest() == xxhash.xxh64(b"a").digest()


@pytest.mark.quick
@pytest.mark.parametrize("base", [dict, OrderedDict, list])
def test_a_lazy_container_is_put_back_without_being_loaded(base):
    class Lazy(base):
        def __iter__(self):
            raise AssertionError("this would import every model")

        keys = items = __iter__

    model, table = nn.Linear(4, 1), Lazy()

    @guard(model, strict=True)
    def step(x):
        table.append(0) if base is list else table.setdefault(len(table))
        model(x.log()).sum().backward()

    step(-torch.ones(4))
    assert (step.failure.warnings[0].message, len(table)) == ("NaN begins at log", 1)


def after_a_replay_that_ends_early(before, after):
    """Run a step whose update ruins the weights. Its replay ends between the two functions."""
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), torch.inf)

    @guard(model, strict=True)
    def step():
        held = before(model)
        model(torch.ones(4, dtype=torch.float32)).backward()
        optimizer.step()
        after(held)

    step()
    assert "begins in the update" in step.failure.warnings[0].message
    return model


@pytest.mark.quick
@pytest.mark.parametrize(
    ("read", "write", "other"),
    [
        (torch.get_default_dtype, torch.set_default_dtype, torch.float64),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
        (torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp, False),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled, True),
        (lambda: os.environ["PATH"], lambda text: os.environ.update(PATH=text), ""),
        (os.getcwd, os.chdir, ".."),
        (gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable(), False),
    ],
    ids=["dtype", "precision", "attention", "anomaly", "environment", "folder", "collector"],
)
def test_a_setting_that_the_step_takes_back_after_its_update(read, write, other):
    usual = read()
    after_a_replay_that_ends_early(lambda _: write(other), lambda _: write(usual))
    found = read()
    write(usual)
    assert found == usual


@pytest.mark.quick
@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        lambda _, f: nn.modules.module.register_module_forward_hook(f),
    ],
    ids=["own", "global"],
)
def test_a_hook_that_the_step_removes_after_its_update(register):
    calls = []
    model = after_a_replay_that_ends_early(
        lambda model: register(model, lambda *_: calls.append(1)), lambda handle: handle.remove()
    )
    model(torch.ones(4))
    assert calls == [1]


@pytest.mark.quick
def test_capture_takes_back_a_hook_that_the_model_adds_once():
    def forward(model, x):
        if not hasattr(model, "is_hooked"):
            model.is_hooked = True
            model.layer.register_forward_hook(lambda _, __, output: output + 1)
        return model.layer(x)

    model = Lambda(forward, layer=nn.Identity())
    capture(model, torch.zeros(()))
    assert model(torch.zeros(())) == 1


@pytest.mark.quick
def test_state_in_the_objects_of_python_and_pytorch():
    class Dice(random.Random):
        pass

    def run(decorate):
        model, sobol, dice = nn.Linear(4, 1), torch.quasirandom.SobolEngine(2), Dice(0)
        local, variable = threading.local(), contextvars.ContextVar("count", default=0)
        sampler = torch.utils.data.RandomSampler(range(99), generator=torch.Generator())
        bits, counts = np.random.PCG64(0), weakref.WeakKeyDictionary({model: 0})
        local.count = 0

        @decorate(model)
        def step(x):
            local.count += 1
            counts[model] += 1
            variable.set(variable.get() + 1)
            model(x.log()).sum().backward()
            return sobol.draw(), dice.random(), next(iter(sampler)), bits.random_raw() % 999

        draws = [step(sign * torch.ones(4)) for sign in (1, -1, 1)]
        return step, draws, local.count, counts[model], variable.get()

    assert watched_and_plain(run).warnings[0].message == "NaN begins at log"


@pytest.mark.quick
def test_a_running_hash_and_shared_counters_are_not_changed_again():
    digest, shared, slots = hashlib.sha256(), multiprocessing.Value("i"), threading.Semaphore(0)

    def count():
        shared.value += 1

    for extra in (lambda: digest.update(b"a"), count, lambda: slots.release()):
        assert "not replayed" in failure_of(extra)
    assert (digest.digest(), shared.value) == (hashlib.sha256(b"a").digest(), 1)
    assert [slots.acquire(blocking=False) for _ in range(2)] == [True, False]


@pytest.mark.quick
def test_a_step_that_holds_a_lock_during_its_update_does_not_wait_for_itself():
    model, lock = nn.Linear(4, 1), threading.Lock()
    optimizer = torch.optim.SGD(model.parameters())

    @guard(model, strict=True)
    def step(x):
        assert lock.acquire(timeout=60)
        model(x.log()).sum().backward()
        optimizer.step()
        lock.release()

    step(-torch.ones(4))
    assert "takes a lock that is already held" in step.failure.warnings[0].message
    assert not lock.locked()


def test_no_row_is_added_to_a_parquet_file_twice():
    parquet = pytest.importorskip("pyarrow.parquet", reason="pyarrow is not installed")
    rows = sys.modules["pyarrow"].table({"loss": [1.0]})
    with parquet.ParquetWriter("losses.parquet", rows.schema) as writer:
        message = failure_of(lambda: writer.write_table(rows))
    assert parquet.read_table("losses.parquet").num_rows == 1
    assert "the step writes" in message


def test_lightning_with_its_default_logger_and_a_tuple_of_loaders():
    class Paired(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def train_dataloader(self):
            return batches(), batches()

        def training_step(self, batch, batch_idx):
            loss = self.layer((batch[0][0].abs() - 9 * (batch_idx == 2)).log()).sum()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    callback = GraphLogger(strict=True)
    trainer(callback, logger=None, enable_checkpointing=True).fit(Paired())
    assert callback.failure.warnings[0].message == "NaN begins at log"


def test_state_in_the_loops_and_callbacks_of_lightning():
    class Patient(Gan):
        def training_step(self, batch, batch_idx):
            self.trainer.fit_loop.min_epochs = (self.trainer.min_epochs or 0) - 1
            self.trainer.early_stopping_callback.patience += 1
            super().training_step(batch, batch_idx)

    def run(*callbacks):
        stopping = lightning.pytorch.callbacks.EarlyStopping("loss", strict=False, verbose=False)
        stopping._run_early_stopping_check = lambda _: None
        fit = trainer(stopping, *callbacks)
        fit.fit(Patient((2, 0)), batches())
        return fit.min_epochs, stopping.patience

    callback = GraphLogger(strict=True)
    assert run(callback) == run()
    assert "backward pass of sqrt" in callback.failure.warnings[0].message


@pytest.mark.quick
def test_handlers_and_paths_are_added_once(monkeypatch, tmp_path):
    logger = logging.getLogger("added_once")
    registered = []
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(atexit, "register", lambda _: registered.append(1))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "imported_late.py").write_text(
        "import logging\nlogging.getLogger('added_once').addHandler(logging.NullHandler())"
    )

    def set_up():
        logger.addHandler(logging.StreamHandler())
        assert (atexit.register(print), len(registered)) == (None, 1)
        sys.path.append("plugins")
        if IS_REPLAYING.get():
            importlib.import_module("imported_late")

    assert failure_of(set_up) == "NaN begins at log"
    assert list(map(type, logger.handlers)) == [logging.StreamHandler, logging.NullHandler]
    assert sys.path.count("plugins") == 1


@pytest.mark.quick
def test_a_request_to_stop_outlasts_the_replay():
    state = SimpleNamespace(stop=False)

    def get_a_signal():
        if IS_REPLAYING.get() and not state.stop:
            signal.raise_signal(signal.SIGTERM)

    def handler(*_):
        state.stop = True

    previous = signal.signal(signal.SIGTERM, handler)
    try:
        assert failure_of(get_a_signal) == "NaN begins at log"
    finally:
        assert signal.signal(signal.SIGTERM, previous) is handler
    assert state.stop


@pytest.mark.parametrize("limit", [0, 1 << 28])
def test_an_image_is_edited_once_and_stays_readable(limit, monkeypatch):
    images = pytest.importorskip("PIL.Image", reason="Pillow is not installed")
    monkeypatch.setattr(objects, "_MAX_COPIED_BYTES", limit)

    def brighten(image):
        image.putpixel((0, 0), image.getpixel((0, 0)) + 1)
        return torch.tensor(np.array(image))

    images.new("L", (2, 2)).save("black.png")
    image = images.open("black.png")
    capture(Lambda(lambda _, image: brighten(image) + 1), image)
    assert image.getpixel((0, 0)) == 0
    assert failure_of(lambda: brighten(image)) == "NaN begins at log"
    assert image.getpixel((0, 0)) == 1

    pen = importlib.import_module("PIL.ImageDraw").Draw(image)
    assert "state cannot be saved" in failure_of(lambda: pen.point((1, 1), 9))


@pytest.mark.parametrize("kind", ["pen", "pixels", "hash", "counter", "generator"])
def test_capture_refuses_to_use_what_it_could_not_put_back(kind):
    image = pytest.importorskip("PIL.Image", reason="Pillow is not installed").new("L", (1, 1))
    held, use, is_unused = {
        "pen": (
            importlib.import_module("PIL.ImageDraw").Draw(image),
            lambda pen: pen.point((0, 0), 9),
            lambda _: image.getpixel((0, 0)) == 0,
        ),
        "pixels": (image.load(), lambda p: p.__setitem__((0, 0), 9), lambda p: p[0, 0] == 0),
        "hash": (
            hashlib.sha256(),
            lambda running: running.update(b"a"),
            lambda running: running.digest() == hashlib.sha256().digest(),
        ),
        "counter": (itertools.count(), next, lambda each: next(each) == 0),
        "generator": ((n for n in range(9)), next, lambda each: next(each) == 0),
    }[kind]
    model = Lambda(lambda self, x, uses: (uses and use(self.held), x + 1)[1], held=held)
    assert capture(model, torch.ones(1), False).warnings == ()
    with pytest.raises(RecordingError, match="could not be undone"):
        capture(model, torch.ones(1), True)
    with pytest.raises(RecordingError, match="could not be undone"):
        capture(Lambda(lambda _, given: use(given)), held)
    assert model.held is held
    assert is_unused(held)


def test_only_the_parts_of_a_data_module_that_the_step_uses_are_searched(monkeypatch):
    monkeypatch.setattr(objects, "_MAX_OBJECTS", 100_000)

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return torch.utils.data.DataLoader([-torch.ones(4)])

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def training_step(self, x):
            self.trainer.datamodule.served.append(1)
            return self.layer(x.log()).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    data = Data()
    data.corpus = [[number] for number in range(100_001)]
    data.served = []
    callback = GraphLogger(strict=True)
    trainer(callback).fit(Model(), datamodule=data)
    assert callback.failure.warnings[0].message == "NaN begins at log"
    assert data.served == [1]


@pytest.mark.quick
def test_another_thread_trains_on_during_a_replay():
    other = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(other.parameters(), 1.0)
    other.steps = queue.SimpleQueue()
    nn.init.zeros_(other.bias)
    go = threading.Event()

    def train():
        go.wait()
        for _ in range(2):
            optimizer.zero_grad()
            other(torch.ones(1)).backward()
            optimizer.step()

    thread = threading.Thread(target=train, daemon=True)

    def count(stepped, *_):
        if stepped is optimizer:
            other.steps.put(1)

    thread.start()
    with register_optimizer_step_post_hook(count):
        assert failure_of(lambda: IS_REPLAYING.get() and (go.set(), thread.join()))
    assert (other.bias.item(), other.steps.qsize()) == (-2, 2)


@pytest.mark.quick
def test_what_another_thread_does_to_its_own_attributes_of_a_shared_object_stands():
    go, done = threading.Event(), threading.Event()

    class Loop:
        def __init__(self):
            self.position, self.ready, self.steps = 0, [], []
            self.shuffler = np.random.default_rng(0)

        def prefetch(self):
            go.wait()
            self.position += 1
            self.ready.append(self.shuffler.random())
            done.set()

        def note(self):
            self.steps.append(1)
            if IS_REPLAYING.get():
                self.added = 1
                go.set()
                done.wait(60)

    loop = Loop()
    threading.Thread(target=loop.prefetch, daemon=True).start()
    assert failure_of(loop.note) == "NaN begins at log"
    assert [*loop.ready, loop.shuffler.random()] == list(np.random.default_rng(0).random(2))
    assert (loop.position, loop.steps, hasattr(loop, "added")) == (1, [1], False)


@pytest.mark.quick
def test_a_function_that_was_imported_by_name_is_held_back_too():
    from atexit import register, unregister
    from os import rename

    from torch import save

    def save_and_register():
        if IS_REPLAYING.get():
            save(1, "replay.pt")
            register(Path.cwd)

    count = atexit._ncallbacks()
    try:
        assert failure_of(save_and_register) == "NaN begins at log"
        assert (Path("replay.pt").exists(), atexit._ncallbacks()) == (False, count)
    finally:
        unregister(Path.cwd)
    Path("a").touch()
    assert "moves or deletes" in failure_of(lambda: IS_REPLAYING.get() and rename("a", "b"))  # noqa: PTH104
    assert Path("a").exists()


@pytest.mark.quick
def test_another_threads_compiled_code_stays_compiled_during_a_recording():
    is_compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    model = nn.Linear(4, 1)
    with ThreadPoolExecutor(1) as pool:
        zero = torch.zeros(())
        pool.submit(is_compiled, zero).result()
        with record(model, measure=True) as recording:
            result = pool.submit(is_compiled, zero).result()
            model(torch.ones(4))
    assert result == 1
    assert [node.op for node in recording.graph.nodes][-2:] == ["linear", "output"]


@pytest.mark.quick
def test_guarded_steps_on_two_threads_leave_pytorch_as_it_was():
    def methods():
        return torch.amp.GradScaler.scale, torch.optim.Optimizer.zero_grad, open, sys.stdout

    def train(number):
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler("cpu")

        @guard(model, f"run{number}", strict=True)
        def step(x):
            optimizer.zero_grad()
            time.sleep(0.001)  # Lets the other thread in.
            scaler.scale(model(x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            return x.log().sum()

        for index in range(10):
            step(torch.ones(4) - 2 * (index == 8))
        return step.failure.occasion

    before = methods()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, range(2))) == ["step 8"] * 2
    assert methods() == before


@pytest.mark.quick
def test_a_guarded_step_that_ends_during_another_threads_replay_leaves_the_scaler_as_it_was():
    has_begun, may_end, has_ended = (threading.Event() for _ in range(3))
    model = nn.Linear(4, 1)

    @guard(nn.Linear(4, 1), "other", strict=True)
    def other_step():
        has_begun.set()
        may_end.wait(60)

    def other_thread():
        other_step()
        has_ended.set()

    @guard(model, strict=True)
    def step(x):
        if IS_REPLAYING.get():
            may_end.set()
            has_ended.wait(60)
        return model(x).sum() + x.log().sum()

    before = torch.amp.GradScaler.scale, torch.amp.GradScaler.step
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(other_thread)
        has_begun.wait(60)
        step(-torch.ones(4))
        assert has_ended.is_set()
        other.result()
    assert (torch.amp.GradScaler.scale, torch.amp.GradScaler.step) == before


@pytest.mark.quick
def test_recordings_that_overlap_on_two_threads_leave_compilation_on():
    is_compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    with ThreadPoolExecutor(1) as pool:
        first, second = record(nn.Identity()), record(nn.Identity())
        first.__enter__()
        pool.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        pool.submit(second.__exit__, None, None, None).result()
    assert is_compiled(torch.zeros(())) == 1


@pytest.mark.quick
def test_the_garbage_collector_runs_no_other_code_inside_a_replay():
    model = nn.Linear(4, 1)

    @guard(model, strict=True)
    def step(x):
        enough_for_a_collection = [[] for _ in range(10_000)]
        loss = model(x.log()).sum() + len(enough_for_a_collection)
        loss.backward()
        return loss

    def callback(*_):
        if IS_REPLAYING.get():
            pytest.fail("A collection started in the replay.")  # This arrives as a warning.

    gc.callbacks.append(callback)
    try:
        step(-torch.ones(2, 4))
    finally:
        gc.callbacks.remove(callback)
    assert gc.isenabled()
    assert [warning.message for warning in step.failure.warnings] == ["NaN begins at log"]
