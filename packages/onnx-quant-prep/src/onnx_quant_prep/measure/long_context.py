"""Confirming a language model at the end of long texts, where its error is larger."""

from dataclasses import dataclass

from onnx_quant_prep.data.batching import Piece
from onnx_quant_prep.data.split import Batches, Run
from onnx_quant_prep.data.state import DecoderSamples
from onnx_quant_prep.errors import ModelRunError, TargetNotMetError
from onnx_quant_prep.measure.long_stream import StreamScore
from onnx_quant_prep.measure.scoring import Scorer
from onnx_quant_prep.measure.targets import Target
from onnx_quant_prep.runtime.session import Session

_SHORTEST_TEXT = 64


class ContextScore(StreamScore):
    """Its `steps` are the tokens of each text."""

    def headroom(self, target: Target, *, with_margin: bool = True) -> float:
        """Always without a margin, since a few texts cannot give a useful one."""
        return target.headroom(self.score, with_margin=False)

    def __str__(self) -> str:
        return f"{self.score} at the end of texts of {self.steps:,} tokens"

    def miss(self, target: Target, how: str) -> TargetNotMetError:
        return TargetNotMetError(
            f"the target of {target} is out of reach in a long context. The best is {self}, "
            f"{how}. Ask for less, or keep the float model.",
            target.best_figure(self.score),
        )


@dataclass(frozen=True)
class LongContext:
    """`steps` counts the tokens of each text."""

    steps: int
    texts: Batches

    @classmethod
    def record(cls, samples: DecoderSamples, run: Run, outputs: list[str]) -> "LongContext | None":
        """The texts are halved until the float model runs, since it may not state its limit."""
        texts = samples.long_texts
        while texts is not None and (length := texts.shape[1]) >= _SHORTEST_TEXT:
            try:
                return cls(length, samples.record_ends(texts, run, outputs))
            except ModelRunError:
                texts = texts[:, -(length // 2) :]
        return None

    def __str__(self) -> str:
        return f"texts of {self.steps:,} tokens"

    def last_step(self) -> Piece:
        """The end of the first text, with the float model's cache."""
        return self.texts.piece(self.texts.sequences()[0][-1])

    def score(self, scorer: Scorer, session: Session) -> StreamScore:
        return ContextScore(self.steps, scorer.score(session, self.texts, range(len(self.texts))))
