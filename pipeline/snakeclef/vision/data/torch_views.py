"""`views.cutting`, with torch's antialiased kernel. It is Pillow's own but for rounding, at three times the speed."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from snakeclef.views import cutting


def torch_kernel(photo: Image.Image | np.ndarray, height: int, width: int, mode: str) -> np.ndarray:
    pixels = torch.from_numpy(np.require(photo, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    return F.interpolate(pixels, (height, width), mode=mode, antialias=True)[0].permute(1, 2, 0).contiguous().numpy()


resample = partial(cutting.resample, kernel=torch_kernel)
resize_short_side = partial(cutting.resize_short_side, kernel=torch_kernel)
resize = partial(cutting.resize, kernel=torch_kernel)
cut_views = partial(cutting.cut_views, kernel=torch_kernel)
