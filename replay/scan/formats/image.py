"""A segmentation mask as an image, which is one sample.

A palette's indices are read, not its colours.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from PIL import Image

from ..chunks import Chunk, from_array
from ..request import ScanRequest

_FORMATS = ("PNG", "BMP", "GIF", "TIFF")


def read(request: ScanRequest) -> Iterator[Chunk]:
    request.refuse_if_column_needed()
    if request.criterion.kind != "range":
        raise request.unusable("an image holds no sequence", "Pass the data that holds the tokens.")
    try:
        with Image.open(request.path, formats=_FORMATS) as image:
            if getattr(image, "n_frames", 1) > 1:
                raise request.unusable("it holds several images", "Save it as a .npy array.")
            pixels = np.asarray(image)
    except (ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise request.damaged(error) from None
    if pixels.ndim == 3:
        colours = pixels[..., :-1] if image.mode.endswith("A") else pixels
        if (colours != colours[..., :1]).any():
            raise request.unusable(
                "it is a colour image, not a mask of class numbers",
                "Pass masks that hold class numbers, "
                "or scan your DataLoader with crash.scan(loader).",
            )
        pixels = colours[..., 0]
    yield Chunk(1, None, from_array(pixels[None]), 1)
