import pytest
import torch
from support import BATCH, assert_converts
from torch.export import Dim

ops = pytest.importorskip("torchvision.ops", reason="needs torchvision's operators")
pytestmark = pytest.mark.quick
SIZE = Dim.DYNAMIC(min=8, max=30)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 2])
def test_roi_align(ratio, aligned):
    def scene(boxes, height, width):
        corner = torch.rand(boxes, 2) * 30 - 8  # Some hang over an edge.
        sides = torch.rand(boxes, 2) * 30
        rois = torch.cat([torch.randint(2, (boxes, 1)), corner, corner + sides], 1)
        return torch.randn(2, 3, height, width), rois

    assert_converts(
        ops.RoIAlign((3, 2), 0.5, ratio, aligned),
        *scene(3, 10, 12),
        shapes=({2: SIZE, 3: SIZE}, {0: BATCH}),
        others=[scene(8, 9, 30), scene(1, 20, 8)],
        tolerance=1e-4,
    )


@pytest.mark.parametrize("masked", [False, True])
def test_deformable_convolution(masked):
    def inputs(batch):
        mask = [torch.rand(batch, 12, 5, 6)] * masked
        return torch.randn(batch, 4, 9, 8), torch.randn(batch, 24, 5, 6) * 3, *mask

    model = ops.DeformConv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2, bias=masked)
    shapes = ({0: BATCH},) * (2 + masked)
    assert_converts(model, *inputs(2), shapes=shapes, others=[inputs(5)], tolerance=1e-4)
