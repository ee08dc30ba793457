"""Non-maximum suppression with results of a fixed size, which an engine can compute."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .errors import InputError


class Detections(NamedTuple):
    """What `nms` keeps."""

    indices: Tensor
    """Of shape (batch, max_detections): the kept boxes by falling score, and then -1."""
    count: Tensor  # type: ignore[assignment]
    """Of shape (batch,): how many boxes each image keeps."""


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_detections: int,
    *,
    score_threshold: float = -math.inf,
    classes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Keep the best boxes of each image, as `torchvision.ops.nms` does, in a form that converts.

    Args:
        boxes: Of shape (batch, boxes, 4), as the corners (x1, y1, x2, y2).
        scores: Of shape (batch, boxes). Among equal scores, the earlier box comes first.
        iou_threshold: A box is dropped if it overlaps a kept one by more than this.
        max_detections: The most boxes that an image keeps.
        score_threshold: Only boxes with a higher score are kept. A score of NaN never is.
        classes: Integers of shape (batch, boxes). Boxes of different classes do not compete.

    Returns:
        `indices` of shape (batch, max_detections), which has the kept boxes by falling score and
        then -1, and `count` of shape (batch,), the number that each image keeps.

    Examples:
        >>> import torch
        >>> import fx_trt_converters as fx_trt
        >>> boxes = torch.tensor([[[0.0, 0, 9, 9], [1, 1, 9, 9], [20, 20, 29, 29]]])
        >>> indices, count = fx_trt.nms(boxes, torch.tensor([[0.7, 0.9, 0.8]]), 0.5, 3)
        >>> indices.tolist(), count.tolist()
        ([[1, 2, -1]], [2])
    """
    if boxes.dim() != 3 or boxes.shape[2] != 4 or scores.shape != boxes.shape[:2]:
        raise InputError(
            "`nms` takes boxes of shape (batch, boxes, 4) and scores of shape (batch, boxes), not "
            f"{tuple(boxes.shape)} and {tuple(scores.shape)}. For one image, pass `boxes[None]`."
        )
    if classes is not None and (classes.shape != scores.shape or classes.is_floating_point()):
        raise InputError(
            f"`classes` must be integers of the scores' shape {tuple(scores.shape)}, not "
            f"{classes.dtype} of shape {tuple(classes.shape)}."
        )
    if not isinstance(max_detections, int) or max_detections < 1:
        raise InputError(f"`max_detections` must be an int above 0, not {max_detections!r}.")
    if not 0 <= iou_threshold <= 1:
        raise InputError(f"`iou_threshold` must be from 0 to 1, not {iou_threshold}.")
    scores = scores.detach().float()
    candidates = torch.where(scores > score_threshold, scores, -math.inf)
    overlap = _float32_at_most(iou_threshold)
    indices = _suppress(boxes.detach().float(), candidates, classes, overlap, max_detections)
    return Detections(indices, (indices >= 0).sum(1))


def _float32_at_most(number: float) -> float:
    """A float32 exceeds the result exactly if it exceeds `number`."""
    nearest = np.float32(number)
    return float(nearest if float(nearest) <= number else np.nextafter(nearest, np.float32(0)))


@torch.library.custom_op("fx_trt::nms", mutates_args=())
def _suppress(
    boxes: Tensor, scores: Tensor, classes: Tensor | None, overlap: float, most: int
) -> Tensor:
    """The indices. A box with a score of -inf is never kept."""
    indices = torch.full((len(boxes), most), -1, device=boxes.device)
    images = torch.arange(len(boxes), device=boxes.device)
    near, far = boxes[..., :2], boxes[..., 2:]
    areas = (far - near).prod(2)
    scores = scores.clone()
    for step in range(most):
        has_any = (scores > -math.inf).any(1)
        if not has_any.any():
            break
        best = scores.argmax(1)
        indices[:, step] = torch.where(has_any, best, -1)
        start = torch.maximum(near, near[images, best, None])
        end = torch.minimum(far, far[images, best, None])
        shared = (end - start).clamp(min=0).prod(2)
        drops = shared / (areas[images, best, None] + areas - shared) > overlap
        if classes is not None:
            drops &= classes == classes[images, best, None]
        scores[drops] = -math.inf
        scores[images, best] = -math.inf
    return indices


_suppress.register_fake(
    lambda boxes, scores, classes, overlap, most: boxes.new_empty(
        (boxes.shape[0], most), dtype=torch.int64
    )
)
NMS = torch.ops.fx_trt.nms.default
