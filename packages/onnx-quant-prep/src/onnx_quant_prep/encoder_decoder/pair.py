"""One search for the encoder and one for the decoder, which confirms both together."""

import time
from contextlib import closing
from dataclasses import fields, replace

import numpy as np

from onnx_quant_prep.data.signature import input_specs
from onnx_quant_prep.data.sources import Data
from onnx_quant_prep.data.split import Run
from onnx_quant_prep.data.state import read_samples
from onnx_quant_prep.encoder_decoder.generation import LOGITS, Generator, Rules
from onnx_quant_prep.encoder_decoder.samples import DecoderSteps, EncoderSamples, Reference
from onnx_quant_prep.encoder_decoder.selection import split_passes
from onnx_quant_prep.errors import InputError, TargetNotMetError
from onnx_quant_prep.io.output_folder import Destinations
from onnx_quant_prep.job import Job, Settings
from onnx_quant_prep.measure.classes import ClassLayout
from onnx_quant_prep.measure.targets import Target
from onnx_quant_prep.model.loading import LoadedModel
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.preparing import lift_weights
from onnx_quant_prep.report.text import speed_notes
from onnx_quant_prep.results import Analysis, QuantizationResult
from onnx_quant_prep.runtime.session import Session
from onnx_quant_prep.select.preprocessor import QuantizationPreprocessor

# The encoder may use this share of the noise power and of the time. The decoder gets the rest.
_ENCODER_SHARE = 0.3
_TIMED_BATCHES = 12


class PairJob:
    def __init__(
        self,
        encoder: LoadedModel,
        decoder: LoadedModel,
        settings: Settings,
        preprocessor: QuantizationPreprocessor | None,
        destinations: Destinations,
    ) -> None:
        target = settings.target
        if target.metric or target.outputs not in (None, (LOGITS,)) or settings.state is not None:
            raise InputError(
                "an encoder and a decoder are judged by the logits that they generate. "
                "Leave `metric`, `outputs` and `state` out, or name one of the files."
            )
        assert destinations.source is not None
        self._settings = settings
        self._size = encoder.size + decoder.size
        for_encoder, for_decoder = split_passes(preprocessor, encoder.model, decoder.model)
        now = time.monotonic()
        deadline = settings.deadline
        own = replace(
            settings,
            target=_share_of(target, _ENCODER_SHARE),
            deadline=deadline and now + _ENCODER_SHARE * (deadline - now),
        )
        self._encoder_job = Job(encoder, own, for_encoder, destinations)
        self._decoder_job = Job(decoder, settings, for_decoder, destinations)
        self._encoder = lift_weights(encoder.model)
        self._decoder = lift_weights(decoder.model)
        rules = Rules.read(destinations.source.folder)
        self._generator = Generator(self._encoder, self._decoder, rules)

    def analyze(self, data: Data) -> Analysis:
        try:
            result = self.search(data, trace_curve=True)
        except TargetNotMetError as error:
            missed = Analysis(**self._decoder_job.basics([]))
            missed.original_bytes = self._size
            missed.notes.append(str(error)[0].upper() + str(error)[1:])
            return missed
        return Analysis(**{key.name: getattr(result, key.name) for key in fields(Analysis)})

    def search(self, data: Data, *, trace_curve: bool) -> QuantizationResult:
        settings = self._settings
        inputs = read_samples(
            data,
            input_specs(self._encoder.proto.graph),
            {},
            settings.batch_size or 1,
            labels=False,
            preprocessing=replace(settings.preprocessing, prompts_only=True),
        )
        with closing(inputs), closing(Reference(inputs, self._generator)) as reference:
            inputs.require_distinct(inputs.search.feeds[0])
            reference.record(_run(self._encoder), _run(self._decoder), settings.progress)
            encoder = self._search_encoder(reference)
            try:
                decoder = self._search_decoder(reference, encoder, trace_curve)
            except TargetNotMetError:
                if isinstance(encoder, str):
                    raise
                encoder = "the decoder needs all the error that the target allows."
                decoder = self._search_decoder(reference, encoder, trace_curve)
            result = self._joined(encoder, decoder)
            self._generate(result, reference)
        return result

    def _search_encoder(self, reference: Reference) -> QuantizationResult | str:
        """The quantized encoder, or the reason why it stays in float."""
        self._settings.progress.say("Searching the encoder")
        samples = EncoderSamples(reference, _run(self._decoder))
        try:
            return self._encoder_job.search(samples, trace_curve=False)
        except TargetNotMetError as error:
            return f"with its share of the error, {error}"

    def _search_decoder(
        self, reference: Reference, encoder: QuantizationResult | str, trace_curve: bool
    ) -> QuantizationResult:
        self._settings.progress.say("Searching the decoder")
        model = self._encoder if isinstance(encoder, str) else encoder._model
        samples = DecoderSteps(reference, _run(model), self._settings.progress)
        return self._decoder_job.search(samples, trace_curve=trace_curve)

    def _joined(
        self, encoder: QuantizationResult | str, decoder: QuantizationResult
    ) -> QuantizationResult:
        """The decoder's accuracy is that of both. The nodes and sizes of both are added up."""
        nodes = [replace(node, name=f"decoder:{node.name}") for node in decoder.nodes]
        notes = [note for note in decoder.notes if note not in speed_notes(decoder)]
        if isinstance(encoder, str):
            model = self._encoder
            size = self._encoder.file_bytes()
            notes.append(f"The encoder stays in float: {encoder}")
        else:
            model = encoder._model
            size = encoder.quantized_bytes or 0
            nodes += [replace(node, name=f"encoder:{node.name}") for node in encoder.nodes]
        return replace(
            decoder,
            nodes=nodes,
            notes=notes,
            original_bytes=self._size,
            quantized_bytes=size + (decoder.quantized_bytes or 0),
            _encoder=model,
        )

    def _generate(self, result: QuantizationResult, reference: Reference) -> None:
        """Let the quantized pair write its own texts, and time it in turns with the float pair."""
        assert result._encoder is not None
        threads = self._settings.threads
        half = reference.held_out
        quantized, exact = (
            [Session(model, threads=threads, arena=True).run for model in pair]
            for pair in ((result._encoder, result._model), (self._encoder, self._decoder))
        )
        equal: list[bool] = []
        timed = set(range(1, len(half.texts))[:: max(1, len(half.texts) // _TIMED_BATCHES)] or [0])
        seconds: list[list[float]] = [[], []]
        texts = self._settings.progress.over(half.texts, "Generating", len(half.texts))
        for number, expected in enumerate(texts):
            source = half.sources.feeds[number]
            # The first batch warms both pairs up.
            pairs = [quantized, exact] if number in timed or number == 0 else [quantized]
            for column, (encode, decode) in enumerate(pairs):
                start = time.perf_counter()
                tokens = self._generator.generate(encode, decode, source)
                if number in timed:
                    seconds[column].append((time.perf_counter() - start) / tokens.shape[1])
                if column == 0:
                    # Equal rows end together, and the end token fills both up from there.
                    length = min(tokens.shape[1], expected.shape[1])
                    equal += (tokens[:, :length] == expected[:, :length]).all(axis=1).tolist()
        result.equal_texts = float(np.mean(equal))
        result.quantized_seconds, result.float_seconds = np.median(seconds, axis=1).tolist()
        result.notes += speed_notes(result)


def _run(model: Model) -> Run:
    return Session(model).run


def _share_of(target: Target, share: float) -> Target:
    """The target for a part that may cause this share of the noise power."""

    def nearer_to_one(limit: float | None, factor: float) -> float | None:
        return None if limit is None else 1 - (1 - limit) * factor

    # Predictions change in proportion to the noise's amplitude.
    share_of_changes = share**0.5
    return Target(
        min_sqnr=None if target.min_sqnr is None else target.min_sqnr - 10 * np.log10(share),
        min_agreement=nearer_to_one(target.min_agreement, share_of_changes),
        share_of_changes=share_of_changes,
        max_kl=target.max_kl and target.max_kl * share,
        min_cosine=nearer_to_one(target.min_cosine, share),
        classes=ClassLayout({LOGITS: -1}),
    )
