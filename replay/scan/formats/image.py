"""A segmentation mask as an image, which is one sample. A palette's indices are read, not its colours."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from PIL import Image

from ..chunks import Chunk, from_array
from ..request import ScanRequest, Unusable

_FORMATS = ("PNG", "BMP", "GIF", "TIFF")


def read(request: ScanRequest) -> Iterator[Chunk]:
    request.refuse_if_column_needed()
    if request.criterion.kind != "range":
        raise Unusable(
            request.path, "an image holds no sequence", "Pass the data that holds the tokens."
        )
    try:
        with Image.open(request.path, formats=_FORMATS) as image:
            if getattr(image, "n_frames", 1) > 1:
                raise Unusable(request.path, "it holds several images", "Save it as a .npy array.")
            pixels, has_alpha = np.asarray(image), image.mode.endswith("A")
    except (ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise request.damaged(error) from None
    if pixels.ndim == 3:
        colours = pixels[..., :-1] if has_alpha else pixels
        if (colours != colours[..., :1]).any():
            remedy = "Pass masks that hold class numbers, or scan your DataLoader with crash.scan(loader)."
            raise Unusable(
                request.path, "it is a colour image, not a mask of class numbers", remedy
            )
        pixels = colours[..., 0]
    yield Chunk(1, None, from_array(pixels[None]), 1)
