"""`nms`, in PyTorch and as a network, against the algorithm written out."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BATCH, Fn
from torch.export import Dim

import fx_trt_converters as fx_trt

pytestmark = pytest.mark.quick


def overlap(a, b):
    width, height = (max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]), 0) for i in (0, 1))
    union = sum((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b)) - width * height
    return width * height / union if union else 0


def greedy(boxes, scores, classes, most):
    kept = []
    for i in sorted((i for i, s in enumerate(scores) if s > 1), key=lambda i: -scores[i]):
        if all(classes[i] != classes[k] or overlap(boxes[i], boxes[k]) <= 0.25 for k in kept):
            kept.append(i)
    return (kept + [-1] * most)[:most]


def scene(batch, count):
    """Small integers, so that scores tie, overlaps equal the threshold and boxes are flat."""
    corner = torch.randint(6, (batch, count, 2)).float()
    boxes = torch.cat([corner, corner + torch.randint(5, corner.shape)], 2)
    scores = torch.tensor([0, 1, 2, 3, 4, math.inf, math.nan])[torch.randint(7, (batch, count))]
    return boxes, scores, torch.randint(2, (batch, count))


def detect(boxes, scores, classes):
    return fx_trt.nms(boxes, scores, 0.25, 6, score_threshold=1, classes=classes)


@functools.cache
def network():
    axes = {0: BATCH, 1: Dim("boxes", min=0, max=9000)}
    return fx_trt.convert(Fn(detect).eval(), scene(2, 9), ((axes,) * 3,))


@given(st.integers(1, 3), st.integers(0, 30), st.integers(0, 999))
def test_it_keeps_what_the_greedy_algorithm_keeps(batch, count, seed):
    torch.manual_seed(seed)
    inputs = scene(batch, count)
    expected = [greedy(*image, 6) for image in zip(*(x.tolist() for x in inputs), strict=True)]
    for indices, kept in (detect(*inputs), network().evaluate(*inputs)):
        assert indices.tolist() == expected
        assert kept.tolist() == [6 - row.count(-1) for row in expected]


def test_it_builds():
    assert network().build()


def test_it_equals_torchvision():
    ops = pytest.importorskip("torchvision.ops", reason="needs torchvision's operators")
    corner = torch.rand(2, 5000, 2) * 600
    boxes, scores = (
        torch.cat([corner, corner + torch.rand(2, 5000, 2) * 200], 2),
        torch.rand(2, 5000),
    )
    model = Fn(lambda boxes, scores: fx_trt.nms(boxes, scores, 0.3, 300)).eval()
    indices, _ = fx_trt.convert(model, (boxes, scores)).evaluate(boxes, scores)
    for image in range(2):
        assert torch.equal(indices[image], ops.nms(boxes[image], scores[image], 0.3)[:300])


@pytest.mark.parametrize("by_class", [False, True])
def test_torchvisions_own_stays_in_pytorch_for_any_number_of_boxes(by_class, tmp_path):
    ops = pytest.importorskip("torchvision.ops", reason="needs torchvision's operators")

    def keep(boxes, logits):
        scores, labels = logits.sigmoid().max(1)
        boxes, labels, scores = (x[scores > 0.5] for x in (boxes, labels, scores))
        if by_class:
            return boxes[ops.batched_nms(boxes, scores, labels, 0.5)]
        return boxes[ops.nms(boxes, scores, 0.5)]

    boxes = torch.tensor([[0.0, 0, 9, 9], [1, 1, 9, 9], [40, 40, 49, 49]])
    logits = torch.tensor([[1.0, 0], [0, 2], [3, 0]])
    fx_trt.compile(Fn(keep).eval(), (boxes, logits), runtime="reference").save(tmp_path / "m.zip")
    module = fx_trt.load(tmp_path / "m.zip", runtime="reference")
    for shift in (0, 1.5, 2.5, 9):
        torch.testing.assert_close(module(boxes, logits - shift), keep(boxes, logits - shift))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": torch.ones(3, 4)}, r"boxes\[None\]"),
        ({"scores": torch.ones(1, 3, 2)}, r"not \(1, 3, 4\) and \(1, 3, 2\)"),
        ({"classes": torch.ones(1, 3)}, "must be integers"),
        ({"max_detections": 0}, "above 0"),
        ({"iou_threshold": 45}, "from 0 to 1"),
    ],
)
def test_bad_arguments(change, message):
    good = {"boxes": torch.ones(1, 3, 4), "scores": torch.ones(1, 3), "iou_threshold": 0.5}
    with pytest.raises(fx_trt.InputError, match=message):
        fx_trt.nms(**good | {"max_detections": 2} | change)


@pytest.mark.parametrize(
    ("choose", "error"),
    [
        (lambda x: x if x.sum() > 0 else -x, fx_trt.TraceError),
        (lambda x: x[x.sum(1) > 0], fx_trt.UnsupportedError),
    ],
)
def test_the_error_for_a_detector_names_the_parts_that_convert(choose, error):
    model, proposals = torch.nn.Sequential(), torch.nn.Sequential()
    proposals.add_module("head", torch.nn.Linear(4, 4))
    proposals.add_module("choose", Fn(choose))
    model.add_module("backbone", torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()))
    model.add_module("rpn", proposals)
    with pytest.raises(error, match=r"on their own: 'backbone', 'rpn\.head'\."):
        fx_trt.convert(model.eval(), (torch.randn(5, 4),))


def test_the_error_for_torchvisions_detectors_names_their_backbone():
    detection = pytest.importorskip("torchvision.models.detection", reason="needs torchvision")
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, 8))
    backbone.out_channels = 4
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    boxes = detection.anchor_utils.DefaultBoxGenerator([[2]])
    small = {"min_size": 32, "max_size": 32}
    head = detection.ssd.SSDHead([4], [4], 2)
    for model in (
        detection.FasterRCNN(backbone, 2, rpn_anchor_generator=anchors, **small),
        detection.RetinaNet(backbone, 2, anchor_generator=anchors, **small),
        detection.ssd.SSD(backbone, boxes, (32, 32), 2, head=head),
    ):
        with pytest.raises(fx_trt.FxTrtError, match=r"on their own: .*'backbone'"):
            fx_trt.convert(model.eval(), ([torch.rand(3, 32, 32)],))


def test_torchvisions_resize_of_bytes():
    v2 = pytest.importorskip("torchvision.transforms.v2", reason="needs torchvision")
    images = torch.randint(256, (2, 3, 37, 50), dtype=torch.uint8)
    model = v2.Resize((16, 24)).eval()
    assert torch.equal(fx_trt.convert(model, (images,)).evaluate(images), model(images))


class Detect(torch.nn.Module):
    """Suppression on a detector's output of shape (batch, 4 + classes, anchors)."""

    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, images):
        rows = self.detector(images)[0].mT
        centres, sizes = rows[..., :2], rows[..., 2:4]
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
        return boxes, rows[..., 4:].amax(2), *fx_trt.nms(boxes, rows[..., 4:].amax(2), 0.25, 6)


class TinyYolo(torch.nn.Module):
    """YOLO's head in small: a grid of anchors that follows the image, and binned distances."""

    def __init__(self):
        super().__init__()
        self.levels = torch.nn.ModuleList(torch.nn.Conv2d(3, 4 * 4 + 2, n, n) for n in (16, 32))

    def forward(self, images):
        found = []
        for level in self.levels:
            features = level(images)
            ys, xs = torch.meshgrid(*map(torch.arange, features.shape[2:]), indexing="ij")
            anchors = torch.stack([xs, ys]).flatten(1) + 0.5
            bins, logits = features.flatten(2).split([16, 2], 1)
            distances = bins.unflatten(1, (4, 4)).softmax(2).mT @ torch.arange(4.0)
            before, after = distances.chunk(2, 1)
            box = torch.cat([anchors + (after - before) / 2, before + after], 1) * level.stride[0]
            found.append(torch.cat([box, logits.sigmoid()], 1))
        return (torch.cat(found, 2),)


def yolo11():
    tasks = pytest.importorskip("ultralytics.nn.tasks", reason="needs ultralytics")
    model = tasks.DetectionModel("yolo11n.yaml", nc=3, verbose=False)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():  # Without real statistics, random weights let the image fade.
        model.train()(torch.rand(8, 3, 96, 96))
    return model


@pytest.mark.parametrize("make", [TinyYolo, yolo11])
def test_a_detector_converts_whole_at_dynamic_sizes(make, monkeypatch, tmp_path):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    model = Detect(make()).eval()
    axes = {0: BATCH, 2: 32 * Dim("rows", min=2, max=8), 3: 32 * Dim("columns", min=2, max=8)}
    network = fx_trt.convert(model, (torch.rand(2, 3, 64, 96),), (axes,))
    assert network.build()
    images = torch.rand(3, 3, 128, 64)
    boxes, scores, indices, _ = network.evaluate(images)
    with torch.no_grad():
        expected_boxes, expected_scores, *_ = model(images)
    torch.testing.assert_close(boxes, expected_boxes, rtol=0, atol=0.05)  # In pixels.
    torch.testing.assert_close(scores, expected_scores, rtol=2e-3, atol=1e-6)
    for image in range(3):
        above_one = (scores[image].double() + 2).tolist()
        expected = greedy(boxes[image].tolist(), above_one, [0] * len(above_one), 6)
        assert indices[image].tolist() == expected
