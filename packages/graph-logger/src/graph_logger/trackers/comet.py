"""Comet: the model graph, the viewer in the HTML tab, and the picture and the JSON as assets."""

import html
from typing import Any

from graph_logger.trackers.bundle import Bundle


def log(logger: Any, bundle: Bundle) -> None:
    """Store the graph, in place of the `str(model)` that Lightning and Comet put there."""
    experiment = logger.experiment
    experiment.set_model_graph(bundle.text("dot"), overwrite=True)
    # Comet joins all of an experiment's HTML into one page. A frame keeps ours apart.
    page = html.escape(bundle.text("html"))
    experiment.log_html(
        f'<iframe title="Model graph" style="width:100%;height:90vh;border:0" srcdoc="{page}">'
        "</iframe>"
    )
    for suffix in ("svg", "json"):
        experiment.log_asset_data(
            bundle.text(suffix), name=f"{bundle.name}.{suffix}", overwrite=True
        )
