"""The settings of the plug-in module, `[members.NAME.pim]`."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from snakeclef.config.base import Config


class PimHeadConfig(Config):
    """The plug-in module's architecture, for a member with `head = "pim"`."""

    max_grid: int | None = Field(default=None, ge=2)
    """Average-pool each map until no side has more points than this. It saves most of the cost on a ConvNet."""
    fpn: bool = True
    """Give the four maps one width, and add them top-down."""
    width: int = Field(default=512, ge=8, le=8192)
    """The width of the FPN and of the combiner."""
    projection: Literal["linear", "mlp"] = "linear"
    """How the FPN brings a map to that width. `mlp` has two layers, the authors' choice."""
    enlarge: Literal["bilinear", "learned"] = "bilinear"
    """How the FPN enlarges a map. `learned` is a linear map over positions, the authors' choice for Swin."""
    selector: bool = True
    """Keep only each map's most confident points. Without it the combiner takes them all."""
    keep: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] | None = None
    """The points kept of each map, finest first. Unset: 1/9, 2/9, 4/9 and 2/9 of them."""
    combiner: Literal["graph", "sum", "mlp", "none"] = "graph"
    """What classifies the kept points together."""
    graph_layers: int = Field(default=1, ge=1, le=3)
    """Each further layer has half the super-nodes."""
    pooling_ratio: float = Field(default=1 / 32, gt=0, le=1)
    """The first graph layer's super-nodes, as a share of the kept points. There are at least 8."""
    predict: Literal["all", "combiner", "top-1", "top-2", "top-3", "top-4"] = "all"
    """The heads whose softmax is averaged: all, the combiner alone, or the k most confident for each photo."""


class PimConfig(PimHeadConfig):
    """The plug-in module, with how it trains."""

    block_loss: float = Field(default=1, ge=0)
    """λb, on each map's mean logits."""
    selected_loss: float = Field(default=0, ge=0)
    """λs, on the kept points."""
    flattening_loss: float = Field(default=5, ge=0)
    """λn, on the dropped points."""
    combiner_loss: float = Field(default=1, ge=0)
    """λc, on the combiner."""
    lr_scale: float = Field(default=1, gt=0)
    """The module's learning rate over that of the backbone's last layer."""

    @model_validator(mode="after")
    def _the_combiner_is_there_to_predict(self) -> Self:
        if self.predict == "combiner" and (self.combiner == "none" or not self.combiner_loss):
            raise ValueError('predict = "combiner" needs a combiner, and a combiner_loss above 0')
        return self
