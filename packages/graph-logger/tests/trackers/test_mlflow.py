from pathlib import Path

from lightning.pytorch.loggers import MLFlowLogger
from lightning_support import Classifier, batches, trainer
from mlflow import MlflowClient

from graph_logger import Graph, GraphLogger


def test_artifacts(tmp_path):
    store = f"sqlite:///{tmp_path.as_posix()}/mlflow.db"
    logger = MLFlowLogger(tracking_uri=store, artifact_location=(tmp_path / "artifacts").as_uri())
    callback = GraphLogger(strict=True)
    trainer(callback, logger=logger).fit(Classifier(), batches())
    client = MlflowClient(store)
    names = {artifact.path for artifact in client.list_artifacts(logger.run_id)}
    assert names == {"model_graph.html", "model_graph.json", "model_graph.svg"}
    folder = Path(client.download_artifacts(logger.run_id, ""))
    assert Graph.load(folder / "model_graph.json") == callback.graph
    assert (folder / "model_graph.html").read_bytes() == callback.files["html"].read_bytes()
