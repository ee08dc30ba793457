"""The demo's steps in order, and what is measured after each."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import accuracy_score, roc_auc_score

from fx_trt_converters import MissingTensorRTError
from graph_logger import Graph
from onnx_quant_prep import QuantizationResult
from outfeed_layers import Finding, OutfeedCallback
from tools.demo import classifier, detector, digits, engine, int8
from tools.demo.digits import Digits
from tools.demo.engine import Engine

ANOMALY = 9  # The digit that the detector never sees in training.


@dataclass(frozen=True)
class Quantized:
    """A model's test score as it was trained and as INT8, and the search's own figures."""

    before: float
    after: float
    result: QuantizationResult


@dataclass(frozen=True)
class Results:
    test: Digits
    findings: list[Finding]
    outfeed: OutfeedCallback
    accuracy: Quantized
    graph: Graph
    rows_collected: int
    bank_shape: tuple[int, ...]
    nearest_accuracy: float
    reload_error: float
    scores: NDArray[np.float32]
    auroc: Quantized
    engine: Engine | None  # None where TensorRT has no build.


def run(folder: Path) -> Results:
    folder.mkdir(parents=True, exist_ok=True)
    train, test = digits.load()
    normal = train.without(ANOMALY)
    images = torch.from_numpy(test.images)

    say("Training the Keras classifier with too high a learning rate, then with a good one")
    findings = classifier.diagnose(train, folder / "classifier-health.html")
    model, outfeed = classifier.train(train, folder)
    say("Exporting and quantizing it")
    exported = classifier.export(model, folder / "classifier.onnx")
    result = int8.quantize_file(exported, train.images, int8.MIN_AGREEMENT)
    accuracy = Quantized(
        before=accuracy_of(model.predict(test.images, verbose=0), test),
        after=accuracy_of(int8.predict(folder / "classifier-int8.onnx", test.images), test),
        result=result,
    )

    say("Training the Lightning anomaly detector")
    trained, graph_logger = detector.train(normal, folder)
    assert graph_logger.graph is not None
    shutil.copy(graph_logger.files["html"], folder / "detector-graph.html")
    # A new Detector's bank is empty. It takes its shape from the checkpoint.
    checkpoint = folder / "detector.ckpt"
    loaded = detector.Detector.load_from_checkpoint(checkpoint, "cpu", weights_only=True).eval()
    with torch.no_grad():
        scores = loaded(images)
        reload_error = float((scores - trained(images)).abs().max())
        known = test.without(ANOMALY)
        nearest = loaded.nearest_label(torch.from_numpy(known.images))

    say("Exporting and quantizing it")
    exported = detector.export(loaded, images[:2], folder / "detector.onnx")
    # All ten digits: the samples should be like what the detector meets in use.
    result = int8.quantize_file(exported, train.images)
    auroc = Quantized(
        before=auroc_of(scores.numpy(), test),
        after=auroc_of(int8.predict(folder / "detector-int8.onnx", test.images), test),
        result=result,
    )

    say("Checking and building an FP16 TensorRT engine of its feature extractor")
    try:
        samples = torch.from_numpy(train.images[:256])
        built = engine.build(loaded.features, samples, images, folder / "features.engine")
    except MissingTensorRTError as error:
        say(f"Left out the engine: {error}")
        built = None

    return Results(
        test=test,
        findings=findings,
        outfeed=outfeed,
        accuracy=accuracy,
        graph=graph_logger.graph,
        rows_collected=len(normal.labels),
        bank_shape=tuple(loaded.bank.rows.shape),
        nearest_accuracy=float(accuracy_score(known.labels, nearest)),
        reload_error=reload_error,
        scores=scores.numpy(),
        auroc=auroc,
        engine=built,
    )


def accuracy_of(logits: NDArray[np.float32], test: Digits) -> float:
    return float(accuracy_score(test.labels, logits.argmax(axis=1)))


def auroc_of(scores: NDArray[np.float32], test: Digits) -> float:
    return float(roc_auc_score(test.labels == ANOMALY, scores))


def say(step: str) -> None:
    print(step, file=sys.stderr, flush=True)
