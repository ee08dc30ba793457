"""Image files, turned into feeds by transformers' image processors."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnx_quant_prep.data.processors import AS_ARRAYS, load_processor, processor_settings, to_feed
from onnx_quant_prep.data.signature import TensorSpec
from onnx_quant_prep.errors import InputError, first_line, listing, missing_extra, suggestion
from onnx_quant_prep.io.files import reading, refuse_pointer
from onnx_quant_prep.model import Array

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".pgm", ".tif", ".tiff"),
    ".webp",
)
# What a config that names no processor may say, and what holds where it is silent.
_HAND_WRITTEN: dict[str, Any] = {
    "do_resize": True,
    "size": 224,
    "resample": 2,
    "do_center_crop": False,
    "crop_size": 224,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
    "do_convert_rgb": False,
}
_WHOLE = "whole numbers, without quotes or a point", lambda value: isinstance(value, int)
_FINITE = "finite numbers", lambda value: isinstance(value, int | float) and math.isfinite(value)
_NUMBERS: dict[str, tuple[str, Callable[[object], bool]]] = {
    **dict.fromkeys(("size", "crop_size", "resample"), _WHOLE),
    **dict.fromkeys(("image_mean", "image_std", "rescale_factor"), _FINITE),
}
# Scaling the shorter edge of a thinner image up to the model's size takes gigabytes.
_THINNEST = 100


class ImageEncoder:
    """Does what the processor of a `preprocessor_config.json` does."""

    def __init__(self, path: Path, specs: Mapping[str, TensorSpec]) -> None:
        self._path = path
        self._specs = specs
        self.notes: list[str] = []
        images = [spec for spec in specs.values() if spec.shape is None or len(spec.shape) >= 4]
        if not images:
            takes = listing(f"{spec.name!r} as {spec}" for spec in specs.values())
            raise InputError(f"the model takes {takes}, not one batch of images. {AS_ARRAYS}")
        self._spec = images[0]
        shape = self._spec.shape or ("n", 3, "h", "w")
        self._channels_last = shape[-1] in (1, 3) and shape[-3] not in (1, 3)
        self._mode = "L" if shape[-1 if self._channels_last else -3] == 1 else "RGB"

        settings = processor_settings(path, "image_processor")
        _check_values(settings, path)
        if not settings.keys() & {"image_processor_type", "feature_extractor_type"}:
            settings = _completed(settings, path)
        self._processor = load_processor("AutoImageProcessor", settings, path, "images")
        if self._mode == "L":
            self._processor.do_convert_rgb = False
            for key in "image_mean", "image_std":  # Processors repeat these for three channels.
                if len(values := np.unique(getattr(self._processor, key, None) or ())) == 1:
                    setattr(self._processor, key, values.item())

    def encode(self, path: Path) -> dict[str, Array]:
        image = _open(path, self._mode)
        size = getattr(self._processor, "size", None) or {}
        is_unbounded = size.get("shortest_edge") and not size.get("longest_edge")
        if is_unbounded and max(image.size) > _THINNEST * min(image.size):
            raise InputError(
                f"{path} has {image.width} × {image.height} pixels, and one edge may be at most "
                f"{_THINNEST} times the other. Crop it, or take it out of the folder."
            )
        try:
            pixels = np.atleast_3d(np.array(image))
            made = dict(self._processor(pixels, input_data_format="channels_last"))
        except Exception as error:  # The library's errors have no common base.
            raise InputError(
                f"the settings in {self._path} cannot be applied to {path}: {first_line(error)}. "
                "Check `size`, `crop_size`, `resample`, `image_mean` and `image_std`."
            ) from error
        if "pixel_values" in made:
            batch = np.asarray(made["pixel_values"])
            made.setdefault("pixel_mask", np.ones((1, *batch.shape[-2:]), np.int64))
            made["pixel_values"] = np.moveaxis(batch, -3, -1) if self._channels_last else batch
        feed = to_feed(made, self._processor.model_input_names[0], self._specs, "images")
        if not self._spec.fits(shape := feed[self._spec.name].shape, from_axis=1):
            raise InputError(
                f"{self._path} turns {path} into the shape {list(shape)}, but the model "
                f"takes {self._spec}. Correct its `size` or `crop_size`."
            )
        return feed


def _check_values(settings: Mapping[str, Any], path: Path) -> None:
    """transformers would take "false" for true, and divide by zero."""
    for key, value in settings.items():
        if key.startswith("do_") and not isinstance(value, int | None):
            raise InputError(f"{key!r} in {path} is {value!r}, not true or false.")
        if key in _NUMBERS and value is not None:
            expected, is_valid = _NUMBERS[key]
            if not all(map(is_valid, _entries(value))):
                raise InputError(f"{key!r} in {path} is {value!r}, but must hold {expected}.")
    if 0 in _entries(settings.get("image_std")):
        raise InputError(f"`image_std` holds a zero in {path}.")


def _entries(setting: object) -> list[object]:
    """transformers writes null for the keys of a size that do not apply."""
    if isinstance(setting, dict):
        return [value for value in setting.values() if value is not None]
    return setting if isinstance(setting, list) else [setting]


def _completed(given: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A hand-written config, for CLIP's processor, which resizes, crops and normalizes."""
    for key in given.keys() - _HAND_WRITTEN.keys():
        raise InputError(
            f"{path} names no `image_processor_type`, and {key!r} is not a setting of a config "
            f"without one.{suggestion(key, _HAND_WRITTEN)} Those are {', '.join(_HAND_WRITTEN)}."
        )
    given = {key: value for key, value in given.items() if value is not None}
    settings = _HAND_WRITTEN | {"do_center_crop": "crop_size" in given} | given
    for key in "size", "crop_size":
        edges = [settings[key]] * 2 if isinstance(settings[key], int) else settings[key]
        if isinstance(edges, list):
            settings[key] = dict(zip(("height", "width"), edges, strict=False))
    return settings | {"image_processor_type": "CLIPImageProcessor"}


def _open(path: Path, mode: str) -> "Image":
    """Upright and without transparency, as transformers' `load_image` gives it."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise missing_extra("images", "Pillow") from error
    refuse_pointer(path, "an image")
    with reading(f"the image {path}"), path.open("rb") as file:
        try:
            image = ImageOps.exif_transpose(Image.open(file))
            is_deep = image.mode.startswith(("I", "F"))
            image = (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
        except Exception as error:  # Each of Pillow's decoders fails in its own way.
            raise InputError(
                f"{path} is damaged, too large or not an image ({type(error).__name__}). "
                "Repair it, or take it out of the folder."
            ) from error
    if is_deep:
        raise InputError(f"{path} has more than 8 bits a channel. {AS_ARRAYS}")
    return image
