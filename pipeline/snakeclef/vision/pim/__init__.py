"""The plug-in module (PIM) of Chou, Lin and Kao, 2022. Each part is a plain torch module that works by itself.

A map is [photos, points, channels], its points in reading order.
"""

from snakeclef.vision.pim.combiner import GraphCombiner, MlpCombiner, SumCombiner
from snakeclef.vision.pim.fpn import FPN
from snakeclef.vision.pim.loss import PimLoss
from snakeclef.vision.pim.selector import Selection, Selector
from snakeclef.vision.pim.taps import four_maps

__all__ = ["FPN", "GraphCombiner", "MlpCombiner", "PimLoss", "Selection", "Selector", "SumCombiner", "four_maps"]
