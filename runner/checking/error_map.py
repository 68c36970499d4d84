"""A wrong output as a small picture: rows down, the last axis across."""

from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d

SIDE = 320
# Colours by log10(error / limit): blues are within the limit, yellow to red beyond it.
LEVELS = [-2.0, 0.0, 0.001, 1.0, 2.0]
COLOURS = [(240, 244, 248), (120, 160, 200), (255, 214, 80), (235, 110, 30), (165, 15, 21)]
MISMATCH = (200, 0, 200)


def save_error_map(ratios: Tensor, path: Path) -> None:
    """Each pixel shows the worst of the elements that it covers."""
    table = ratios.reshape(-1, ratios.shape[-1] if ratios.ndim else 1)
    size = (min(table.shape[0], SIDE), min(table.shape[1], SIDE))
    worst = adaptive_max_pool2d(table[None], size)[0].cpu().numpy()
    level = np.log10(worst.clip(1e-3, 1e3))
    pixels = np.stack([np.interp(level, LEVELS, channel) for channel in zip(*COLOURS, strict=True)], axis=-1)
    pixels[np.isinf(worst)] = MISMATCH
    Image.fromarray(pixels.astype(np.uint8)).resize((SIDE, SIDE), Image.Resampling.NEAREST).save(path)
