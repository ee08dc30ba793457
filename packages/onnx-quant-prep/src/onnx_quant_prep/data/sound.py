"""Recordings, turned into feeds by transformers' feature extractors."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from onnx_quant_prep.data.processors import load_processor, processor_settings, to_feed
from onnx_quant_prep.data.signature import TensorSpec
from onnx_quant_prep.errors import InputError, first_line, missing_extra
from onnx_quant_prep.io.files import reading, refuse_pointer
from onnx_quant_prep.model import Array

# FFmpeg's name of each container. Naming it keeps a playlist from opening other files.
_CONTAINERS = "aac,aiff,flac,mov,mp3,ogg,wav"
SUFFIXES = (".aac", ".aif", ".aiff", ".flac", ".m4a", ".mp3", ".oga", ".ogg", ".opus", ".wav")
_LONGEST_SECONDS = 600


class SoundEncoder:
    """Mixes a recording down to one channel, resamples it, and extracts the model's features."""

    def __init__(self, path: Path, specs: Mapping[str, TensorSpec]) -> None:
        self._path = path
        self._specs = specs
        settings = processor_settings(path, "feature_extractor")
        self._extractor = load_processor("AutoFeatureExtractor", settings, path, "sound")
        self._rate = getattr(self._extractor, "sampling_rate", 0)
        if not isinstance(self._rate, int) or self._rate < 1:
            raise InputError(f"{path} has no `sampling_rate`, so it is not for sound.")
        # Whisper reads a window of fixed length.
        self._window: int | None = getattr(self._extractor, "n_samples", None)
        self._cut = 0

    @property
    def notes(self) -> list[str]:
        if not self._cut or self._window is None:
            return []
        return [f"{self._cut} of the recordings were cut to {self._window / self._rate:g} seconds."]

    def encode(self, path: Path) -> dict[str, Array]:
        longest = self._window or _LONGEST_SECONDS * self._rate
        wave = _decode(path, self._rate, longest)
        if len(wave) > longest and self._window is None:
            raise InputError(f"{path} is longer than {_LONGEST_SECONDS} seconds. Cut it up.")
        self._cut += len(wave) > longest
        masks = {"return_attention_mask": True} if "attention_mask" in self._specs else {}
        try:
            made = self._extractor(wave[:longest], sampling_rate=self._rate, **masks)
        except Exception as error:  # The library's errors have no common base.
            raise InputError(
                f"the settings in {self._path} cannot be applied to {path}: {first_line(error)}."
            ) from error
        return to_feed(made, self._extractor.model_input_names[0], self._specs, "recordings")


def _decode(path: Path, rate: int, longest: int) -> Array:
    """It stops soon after `longest` values."""
    try:
        import av
    except ImportError as error:
        raise missing_extra("sound", "av") from error
    refuse_pointer(path, "a recording")
    parts: list[av.AudioFrame] = []
    length = 0.0
    with reading(f"the recording {path}"), path.open("rb") as file:
        try:
            options = {"format_whitelist": _CONTAINERS}
            with av.open(file, "r", options=options, metadata_errors="ignore") as container:
                resampler = av.AudioResampler(format="fltp", rate=rate)
                for frame in container.decode(audio=0):
                    parts += resampler.resample(frame)
                    length += frame.samples * rate / frame.sample_rate
                    if length > longest + rate:
                        break
                parts += resampler.resample(None)
            wave: Array = np.concatenate([part.to_ndarray().mean(axis=0) for part in parts])
        except (av.FFmpegError, IndexError, ValueError) as error:
            raise InputError(
                f"{path} is damaged, empty or not a recording. "
                "Repair it, or take it out of the folder."
            ) from error
    return wave
