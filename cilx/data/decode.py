"""One image as upright 8-bit RGB pixels."""

from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cilx.errors import UserError
from cilx.specs import DataInfo

ImageSource = Path | bytes | np.ndarray
"""An image file, a file's content, or [H, W, 3] uint8 pixels."""
DECODE_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
"""The exceptions that a corrupt or oversized file raises."""
_MAX_PIXELS = 100_000_000


def decode_image(source: ImageSource, fit: int | None = None, interpolation: str = "bilinear") -> np.ndarray:
    """[H, W, 3] uint8; with `fit`, the central square at that size.

    Transparent areas become white, and 16-bit values are scaled, not clipped.
    """
    if isinstance(source, np.ndarray):
        return source if fit is None else _crop_and_resize(Image.fromarray(source), fit, interpolation)
    with Image.open(source if isinstance(source, Path) else BytesIO(source)) as opened:
        if opened.width * opened.height > _MAX_PIXELS:
            raise ValueError(f"{opened.width} x {opened.height} is over the limit of {_MAX_PIXELS:,} pixels")
        ImageOps.exif_transpose(opened, in_place=True)
        image: Image.Image = opened
        if image.mode == "F":
            raise ValueError("floating-point pixels have no known range; save it with 8 or 16 bits")
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        return np.asarray(image) if fit is None else _crop_and_resize(image, fit, interpolation)


def decode_or_raise(source: ImageSource, info: DataInfo) -> np.ndarray:
    """As `decode_image` at the size of `info`, but an unreadable image raises `UserError`."""
    try:
        return decode_image(source, info.stored_size, info.interpolation)
    except DECODE_ERRORS as error:
        raise UserError(f"Cannot read {source if isinstance(source, Path) else 'an image'}: {error}") from error


def _crop_and_resize(image: Image.Image, size: int, interpolation: str) -> np.ndarray:
    return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling[interpolation.upper()]))
