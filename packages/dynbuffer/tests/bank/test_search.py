"""Search and coreset against plain float64 loops."""

import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from dynbuffer import MemoryBank
from dynbuffer._bank import coreset, search

METRICS = ["euclidean", "cosine"]
DATA = {
    "normal": lambda n, d: torch.randn(n, d),
    "offset": lambda n, d: torch.randn(n, d) + 1e4,
    "far clusters": lambda n, d: torch.randn(n, d) + 1e5 * (2 * torch.randint(2, (n, 1)) - 1),
    "float64 clusters": lambda n, d: torch.randn(n, d).double() + 1e10 * torch.randint(2, (n, 1)),
    "duplicates": lambda n, d: torch.randn(3, d)[torch.randint(3, (n,))],
    "bfloat16": lambda n, d: torch.randn(n, d).bfloat16(),
    "bytes": lambda n, d: torch.randint(1, 256, (n, d), dtype=torch.uint8),
}


def bank_of(rows):
    bank = MemoryBank()
    bank.append(rows)
    return bank


def all_distances(queries, rows, metric="euclidean"):
    queries = queries.double()
    rows = rows.double()
    if metric == "cosine":
        queries, rows = (t / t.norm(dim=1, keepdim=True) for t in (queries, rows))
    distances = torch.stack([(rows - query).norm(dim=1) for query in queries])
    return distances**2 / 2 if metric == "cosine" else distances


def check(found, queries, rows, k, metric):
    distances, indices = found
    truth = all_distances(queries, rows, metric)
    assert_close(distances.double(), truth.topk(k, largest=False).values, rtol=1e-5, atol=1e-18)
    assert_close(distances.double(), truth.gather(1, indices), rtol=1e-5, atol=1e-18)
    assert all(len(set(line)) == k for line in indices.tolist())


@pytest.mark.quick
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", DATA)
@settings(max_examples=12)
@given(st.integers(1, 1500), st.integers(1, 20), st.integers(1, 9), st.integers(0, 99))
def test_search_is_exact(metric, kind, size, width, k, seed):
    torch.manual_seed(seed)
    queries, rows = DATA[kind](size + 12, width).split([12, size])
    queries = torch.cat([queries, rows[-4:]])
    k = min(k, size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "BLOCK_ELEMENTS", 2**13)  # So that there are several blocks.
        found = bank_of(rows).search(queries, k, metric)
    check(found, queries, rows, k, metric)
    assert found[0][12:, 0].eq(0).all()


def test_search_is_exact_under_autocast_and_fast_matrix_products():
    queries = torch.randn(20, 64)
    rows = torch.randn(900, 64)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            found = bank_of(rows).search(queries, 3)
    finally:
        torch.set_float32_matmul_precision("highest")
    check(found, queries, rows, 3, "euclidean")


@pytest.mark.parametrize("metric", METRICS)
def test_no_temporary_tensor_grows_with_the_bank(metric):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if torch.is_tensor(result) and not operator.is_view:
                self.elements = max(self.elements, result.numel())
            return result

    bank = MemoryBank()
    bank.rows = torch.randn(60_000, 64)
    with Largest() as largest:
        bank.search(torch.randn(200, 64), 2, metric)
    assert 0 < largest.elements <= search.BLOCK_ELEMENTS


def test_queries_keep_their_leading_dimensions():
    bank = bank_of(torch.randn(9, 2, 3))
    for leading in (), (0,), (4, 5):
        distances, indices = bank.search(torch.randn(*leading, 2, 3), 2)
        assert distances.shape == indices.shape == (*leading, 2)
    assert bank_of(torch.tensor([1, 5, 9])).search(torch.tensor([6.0]))[1].tolist() == [[1]]


def test_a_row_of_zeros_is_at_right_angles_to_all_others():
    rows = torch.tensor([[0.0, 0.0], [1.0, 0.0], [-2.0, 0.0]])
    distances, _ = bank_of(rows).search(rows, 3, "cosine")
    assert_close(distances, torch.tensor([[0.0, 1, 1], [0, 1, 2], [0, 1, 2]]))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["normal", "far clusters"])
def test_gradients_flow_to_the_queries(metric, kind):
    rows = DATA[kind](200, 4)
    queries = DATA[kind](5, 4).requires_grad_()
    truth = all_distances(queries, rows, metric).topk(2, largest=False).values
    found = bank_of(rows).search(queries, 2, metric)[0]
    assert_close(*(torch.autograd.grad(each.sum(), queries) for each in (found, truth)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda bank: bank.search(torch.ones(1, 3)), r"shape \(2,\).*\(1, 3\)"),
        (lambda bank: bank.search([[1.0, 2.0]]), "not list"),
        (lambda bank: bank.search(torch.ones(1, 2), 5), "k=5 rows from a bank of 4"),
        (lambda bank: bank.search(torch.ones(1, 2), 1, "l2"), "metric must be"),
        (lambda bank: bank.search(torch.full((1, 2), torch.nan)), "queries hold NaN"),
        (lambda bank: bank.search(torch.ones(1, 2) * 1j), "real numbers"),
        (lambda bank: bank.coreset(5), "n=5 rows from a bank of 4"),
        (lambda bank: bank.coreset(0.1), "n must be an integer"),
        (lambda _: MemoryBank().search(torch.ones(1, 2)), "a bank of 0"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(bank_of(torch.rand(4, 2)))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_row_that_is_not_finite_is_noticed(value):
    rows = torch.rand(2048, 2)
    rows[1001, 0] = value
    for call in lambda bank: bank.search(rows[:3]), lambda bank: bank.coreset(3):
        with pytest.raises(ValueError, match="bank's rows hold NaN"):
            call(bank_of(rows))


class Scorer(nn.Module):
    def __init__(self, rows, metric):
        super().__init__()
        self.bank = bank_of(rows)
        self.metric = metric

    def forward(self, x):
        return self.bank.search(x, 2, self.metric)


@pytest.mark.parametrize("metric", METRICS)
def test_search_exports_to_onnx(tmp_path, monkeypatch, metric):
    monkeypatch.setattr(search, "_TRACED_ROWS", 512)
    rows = DATA["far clusters"](700, 6)
    queries = DATA["far clusters"](9, 6)
    queries[0] = rows[650]
    shapes = ({0: torch.export.Dim("batch")},)
    path = tmp_path / "model.onnx"
    model = Scorer(rows, metric).eval()
    torch.onnx.export(
        model, (queries[:3],), path, dynamic_shapes=shapes, dynamo=True, verbose=False
    )
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    found = [torch.from_numpy(each) for each in session.run(None, {"x": queries.numpy()})]
    check(found, queries, rows, 2, metric)


def test_search_runs_in_a_compiled_or_strictly_exported_model():
    model = Scorer(torch.randn(50, 3), "euclidean")
    queries = torch.randn(4, 3)
    assert_close(
        torch.export.export(model, (queries,), strict=True).module()(queries), model(queries)
    )
    assert_close(torch.compile(model, backend="eager")(queries), model(queries))


@pytest.mark.quick
@pytest.mark.parametrize("kind", DATA)
@settings(max_examples=12)
@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 60), st.integers(0, 99))
def test_each_pick_of_a_coreset_is_the_farthest_row(kind, size, width, count, seed):
    torch.manual_seed(seed)
    rows = DATA[kind](size, width)
    count = min(count, size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(coreset, "_CANDIDATES", 8)  # So that there are many rounds.
        picks = bank_of(rows).coreset(count).tolist()
    assert (picks[0], len(picks), len(set(picks))) == (0, count, count)
    distances = all_distances(rows[picks], rows).cummin(0).values
    for earlier, pick in zip(distances, picks[1:], strict=False):
        assert earlier[pick] >= earlier.max() * (1 - 1e-5)


def test_only_a_long_coreset_shows_its_progress(monkeypatch, capsys):
    bank = bank_of(torch.randn(30, 2))
    monkeypatch.setattr(coreset, "_SECONDS_UNTIL_PROGRESS_BAR", 1e9)
    bank.coreset(9)
    assert not capsys.readouterr().err
    monkeypatch.setattr(coreset, "_SECONDS_UNTIL_PROGRESS_BAR", 0)
    bank.coreset(9)
    assert "9/9" in capsys.readouterr().err
