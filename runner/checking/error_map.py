"""A wrong output as a small picture: rows down, the last axis across."""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d, interpolate, max_pool2d

SIDE = 320
# Colours by log10(error / limit): blues are within the limit, yellow to red beyond it.
LEVELS = [-2.0, 0.0, 0.001, 1.0, 2.0]
COLOURS = [(240, 244, 248), (120, 160, 200), (255, 214, 80), (235, 110, 30), (165, 15, 21)]
MISMATCH = (200, 0, 200)


def save_error_map(ratios: Tensor, path: Path) -> None:
    """Each pixel shows the worst of the elements that it covers. `ratios`, of any shape, holds error / limit.

    The file also notes the shape and the worst element, from which the report draws axes and a marker.
    """
    table = ratios.reshape(-1, ratios.shape[-1] if ratios.ndim else 1)
    size = (min(table.shape[0], SIDE), min(table.shape[1], SIDE))
    image = interpolate(adaptive_max_pool2d(table[None, None], size).cpu().float(), SIDE, mode="nearest-exact")
    if (image > 1).float().mean() < 0.005:  # a few wrong elements are drawn large enough to see
        grown = max_pool2d(image, 7, stride=1, padding=3)
        image = grown.where(grown > 1, image)
    worst = image[0, 0].numpy()
    level = np.log10(worst.clip(1e-3, 1e3))
    pixels = np.stack([np.interp(level, LEVELS, channel) for channel in zip(*COLOURS, strict=True)], axis=-1)
    pixels[~np.isfinite(worst)] = MISMATCH
    notes = PngInfo()
    notes.add_text("axes", json.dumps({"shape": list(ratios.shape) or [1], "worst": int(table.argmax())}))
    Image.fromarray(pixels.astype(np.uint8)).save(path, pnginfo=notes)
