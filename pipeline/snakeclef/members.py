"""A member's settings, each with its default and its help. `paper` spells out the paper's values."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    PositiveInt,
    StrictBool,
    StringConstraints,
    Tag,
    model_validator,
)

View = Literal[
    "centre", "top-left", "top-right", "bottom-left", "bottom-right",
    "centre-flip", "top-left-flip", "top-right-flip", "bottom-left-flip", "bottom-right-flip",
    "whole", "whole-flip",
]  # fmt: skip
ViewSet = Literal["centre", "flip", "pair", "five-crop", "ten-crop"]
FIVE_CROPS: tuple[View, ...] = ("centre", "top-left", "top-right", "bottom-left", "bottom-right")
VIEW_SETS: dict[str, tuple[str, ...]] = {
    "centre": ("centre",),
    "flip": ("centre", "centre-flip"),
    "pair": ("top-left", "bottom-right-flip"),
    "five-crop": FIVE_CROPS,
    "ten-crop": (*FIVE_CROPS, *(f"{view}-flip" for view in FIVE_CROPS)),
}

# The weights' key leaves a setting out at this value. These are not the defaults, and must never change: a changed
# default then changes the key. Add a new setting here with the value that trains as before, to keep trained weights.
UNKEYED_VALUES: dict[str, object] = {
    "pretrained": True, "size": 224, "pool": "default", "head": "linear", "seed": 0,
    "frozen": False, "tuned_blocks": 0, "head_penalty": 0.2, "head_first": True, "head_last": True,
    "epochs": 10, "phases": [], "batch": 64, "optimiser": "adamw", "base_lr": 4e-3, "min_lr": 1e-6, "warmup": 0.1,
    "layer_decay": None, "freeze_below": 0, "averaging": 0, "weight_decay": 0.05, "clip_gradient": None, "drop_path": 0,
    "loss": "elal", "beta": 1 - 1e-6, "tau": 1, "label_smoothing": 0.1,
    "squash": False, "crop_area": 0.35, "flip": 0.5, "blur": 0, "randaugment": "", "erasing": 0, "mixup": 0,
    "cutmix": 0, "interpolation": "bicubic", "shrink": True, "crop_fraction": 0.875,
    "pim.fpn": True, "pim.width": 512, "pim.enlarge": "bilinear", "pim.selector": True, "pim.keep": None,
    "pim.combiner": "graph", "pim.graph_layers": 1, "pim.pooling_ratio": 1 / 32, "pim.block_loss": 1,
    "pim.selected_loss": 0, "pim.flattening_loss": 5, "pim.combiner_loss": 1, "pim.lr_scale": 1,
}  # fmt: skip


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


class Pim(Settings):
    """The plug-in module, for a member with `head = "pim"`."""

    fpn: bool = True
    """Give the four maps one width, and add them top-down."""
    width: int = Field(default=512, ge=8, le=8192)
    """The width of the FPN and of the combiner."""
    enlarge: Literal["bilinear", "learned"] = "bilinear"
    """How the FPN enlarges a map. `learned` is a linear map over positions, the authors' choice for Swin."""
    selector: bool = True
    """Keep only each map's surest points. Without it the combiner takes them all."""
    keep: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] | None = None
    """The points kept of each map, finest first. Unset: 1/9, 2/9, 4/9 and 2/9 of them."""
    combiner: Literal["graph", "sum", "mlp", "none"] = "graph"
    """What classifies the kept points together."""
    graph_layers: int = Field(default=1, ge=1, le=3)
    """Each further layer has half the super-nodes."""
    pooling_ratio: float = Field(default=1 / 32, gt=0, le=1)
    """The first graph layer's super-nodes, as a share of the kept points."""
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
    predict: Literal["all", "combiner", "top-1", "top-2", "top-3", "top-4"] = "all"
    """The heads whose softmax is averaged: all, the combiner alone, or the k most confident for each photo."""

    @model_validator(mode="after")
    def _the_combiner_is_there_to_predict(self) -> Self:
        if self.predict == "combiner" and (self.combiner == "none" or not self.combiner_loss):
            raise ValueError('predict = "combiner" needs a combiner, and a combiner_loss above 0')
        return self


class Phase(Settings):
    """A cheaper stretch at the start of training."""

    share: float = Field(gt=0, le=1)
    """Its share of the epochs, to the nearest whole epoch."""
    size: int = Field(ge=16)
    """The input's side, up to the member's own."""


class Model(Settings):
    """A member that is trained here."""

    backbone: str
    """Any timm name."""
    pretrained: bool = True
    """Start from the backbone's published weights."""
    weights: Path | None = None
    """Start from this local checkpoint, in place of the download."""
    start_from: str | None = None
    """Start from the trained weights of this earlier member, of the same backbone and folds."""
    size: int = Field(default=224, ge=16, le=2048)
    """The input's side, in pixels."""
    pool: Literal["default", "mean"] = "default"
    """`mean` gives a ViT the mean of its patch tokens, then a fresh LayerNorm."""
    head: Literal["linear", "pim"] = "linear"
    """What stands on the backbone: a linear layer, or the plug-in module."""
    pim: Pim = Pim()
    """The plug-in module's settings."""
    folds: tuple[Annotated[int, Field(ge=0)], ...] | Literal["all"] = (0,)
    """One model is trained for each fold named, and holds it out. `[]` trains one model on all the data."""
    final_fit: bool = False
    """Also train a model on all the data. It alone predicts the test photos, with the decisions tuned on the folds."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Decides the head's start, the order of the photos and every augmentation."""

    frozen: bool = False
    """Keep the backbone as it is, and cache its outputs. There is no augmentation, and a head is fitted in seconds."""
    tuned_blocks: int = Field(default=0, ge=0)
    """For a frozen ViT: train this many last blocks with the head, on cached tokens."""
    head_penalty: float = Field(default=0.2, gt=0)
    """The L2 penalty of a head that is fitted on fixed features: a frozen member's, and the two below."""
    head_first: bool = True
    """Before fine-tuning, fit a linear head on the frozen features of the weights that it starts from, if any."""
    head_last: bool = True
    """After fine-tuning, refit a linear head on the centre views of the training photos, near where it ended."""

    epochs: int = Field(default=10, ge=1)
    """Passes over the training photos."""
    phases: tuple[Phase, ...] = ()
    """Such as `[{share = 0.7, size = 256}]`. The epochs that remain have the full size."""
    batch: int = Field(default=64, ge=2)
    """The total batch, over all cards and accumulated steps."""
    optimiser: Literal["adamw", "sgd"] = "adamw"
    """`sgd` has Nesterov momentum of 0.9."""
    base_lr: float = Field(default=4e-3, gt=0)
    """The peak learning rate is `base_lr * batch / 256`."""
    min_lr: float = Field(default=1e-6, ge=0)
    """Where the cosine ends."""
    warmup: float = Field(default=0.1, ge=0, lt=1)
    """The share of the run over which the rate rises from zero."""
    layer_decay: float | None = Field(default=None, gt=0, le=1)
    """Each layer's rate over the one above. Unset: 0.75 up to 12 blocks, more for deeper ones, and 1 with BatchNorm."""
    freeze_below: float = Field(default=0, ge=0, lt=1)
    """Do not train the layers whose rate, by layer decay, is below this share of the peak."""
    averaging: float = Field(default=0, ge=0, le=1)
    """Keep a moving average of the weights that remembers this share of the run, and end with it. 0 for none."""
    weight_decay: float = Field(default=0.05, ge=0)
    """Biases, norms, the class token and the position embedding get none."""
    clip_gradient: float | None = Field(default=None, gt=0)
    """The largest gradient norm."""
    drop_path: float = Field(default=0.0, ge=0, lt=1)
    """Stochastic depth at the last block."""

    loss: Literal["elal", "cross-entropy", "seesaw"] = "elal"
    """ELAL shifts the logits by each class's effective size, in training only. Seesaw spares rarer classes."""
    beta: float = Field(default=1 - 1e-6, ge=0, lt=1)
    """ELAL's β. At 0 it is cross-entropy; near 1, logit adjustment."""
    tau: float = Field(default=1.0, ge=0)
    """ELAL's τ, the strength of the shift."""
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    """The share of each target that is spread over all classes."""

    squash: bool = False
    """Resize photos to a square of `size / crop_fraction`. Training then crops `size` from it at random."""
    crop_area: float = Field(default=0.35, gt=0, le=1)
    """The least area of the random crop. At 1 there is none, and training sees the centre view."""
    flip: float = Field(default=0.5, ge=0, le=1)
    """The chance of a horizontal flip."""
    blur: float = Field(default=0.0, ge=0, le=1)
    """The chance of a Gaussian blur."""
    randaugment: str = Field(default="", pattern=r"^(rand(-(m|n|mmax|inc)\d+|-(mstd|p)\d+(\.\d+)?)*)?$")
    """timm's RandAugment, such as `rand-m9-mstd0.5-inc1`. Empty for none."""
    erasing: float = Field(default=0.0, ge=0, le=1)
    """The chance that a rectangle is replaced by noise."""
    mixup: float = Field(default=0.0, ge=0)
    """Mixup's alpha; 0 for none."""
    cutmix: float = Field(default=0.0, ge=0)
    """CutMix's alpha; 0 for none. With both, each batch gets one of the two."""
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    """Of the random crop and of RandAugment. `bilinear` loads a quarter sooner."""
    shrink: StrictBool | Annotated[int, Field(ge=32)] = True
    """Shrink large training photos once, if the disk has room: to this short side, or to what the least crop needs."""

    views: ViewSet | Annotated[tuple[View, ...], Field(min_length=1)] = "pair"
    """The views whose logits are averaged: `centre`, `flip`, `pair`, `five-crop`, `ten-crop`, or a list of views."""
    crop_fraction: float = Field(default=0.875, ge=0.25, le=1)
    """For the views, the short side is resized to `size / crop_fraction`."""
    merge_tokens: bool = False
    """In prediction, a plain ViT merges half of its patches for its last third. Other backbones ignore it."""
    weight: float = Field(default=1.0, gt=0)
    """The member's weight in the ensemble, and where tuning starts from."""
    max_photos: int | None = Field(default=None, ge=1)
    """Leave this member out when the data has more photos than this."""
    needs_bf16: bool = False
    """Leave this member out on a CPU without bf16, where it would take three times as long."""

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.head != "pim" and self.pim != Pim():
            raise ValueError('the pim settings need head = "pim"')
        if self.frozen and self.head == "pim":
            raise ValueError("the plug-in module trains with its backbone, so it cannot be frozen")
        if self.tuned_blocks and not self.frozen:
            raise ValueError("tuned_blocks needs frozen = true")
        if self.frozen and not (self.pretrained or self.weights):
            raise ValueError("a frozen member needs pretrained weights, or a weights file")
        if self.fits_head_only and self.loss == "seesaw":
            raise ValueError("a fitted head takes elal or cross-entropy, since seesaw has no minimum to find")
        if self.phases and (self.frozen or self.head == "pim"):
            raise ValueError("phases need a member that is not frozen, and has a linear head")
        if sum(phase.share for phase in self.phases) > 1 + 1e-9:
            raise ValueError("the phases' shares add up to more than 1")
        if self.merge_tokens and (self.frozen or self.head == "pim"):
            raise ValueError("merge_tokens needs a member that is not frozen, and has a linear head")
        if self.start_from and (self.frozen or self.weights):
            raise ValueError("start_from needs a member that is not frozen, and has no weights file")
        if self.frozen and (self.erasing or self.cutmix or self.randaugment or self.blur):
            raise ValueError("a frozen member sees no pixels in training, so it takes no augmentation of them")
        return self

    @property
    def fits_head_only(self) -> bool:
        return self.frozen and not self.tuned_blocks

    @property
    def probe(self) -> "Model | None":
        """The frozen member whose head this one starts with."""
        has_features = (self.pretrained or self.weights) and not self.start_from
        if self.frozen or self.head == "pim" or not (self.head_first and has_features):
            return None
        return self.model_copy(update={"size": self.size_in(0), "crop_fraction": 1.0})

    @property
    def refits_head(self) -> bool:
        return self.head_last and self.head == "linear" and not self.frozen

    @property
    def head_names(self) -> tuple[str, ...]:
        if self.head == "linear":
            return ("linear",)
        return ("map-1", "map-2", "map-3", "map-4", *["combiner"] * (self.pim.combiner != "none"))

    @property
    def answering_head(self) -> str:
        return self.pim.predict if self.head == "pim" else "linear"

    @property
    def view_names(self) -> tuple[str, ...]:
        return VIEW_SETS[self.views] if isinstance(self.views, str) else tuple(dict.fromkeys(self.views))

    def size_in(self, epoch: int) -> int:
        end = 0.0
        for phase in self.phases:
            if epoch + 0.5 <= (end := end + phase.share * self.epochs):
                return min(phase.size, self.size)
        return self.size

    def training_settings(self) -> dict[str, Any]:
        """What the weights depend on, where it differs from UNKEYED_VALUES."""
        later = {"folds", "final_fit", "start_from", "weights", "max_photos", "needs_bf16"}
        later |= {"views", "merge_tokens", "weight"}
        if not (self.frozen or self.squash or self.crop_area == 1 or self.refits_head):
            later.add("crop_fraction")
        settings = self.model_dump(mode="json", exclude=later | {"pim"})
        if self.head == "pim":
            pim = self.pim.model_dump(mode="json", exclude={"predict"})
            settings |= {f"pim.{key}": value for key, value in pim.items()}
        return {key: value for key, value in settings.items() if (key, value) not in UNKEYED_VALUES.items()}


class Outside(Settings):
    """A member that is someone else's predictions."""

    scores: Path
    """Parquet or CSV: `file_path`, then each class's probability or logit. Labelled rows are taken as out-of-fold."""
    weight: float = Field(default=1.0, gt=0)
    """The member's weight in the ensemble, and where tuning starts from."""


def _member_kind(member: Any) -> str:
    return "Outside" if isinstance(member, Outside) or (isinstance(member, dict) and "scores" in member) else "Model"


Member = Annotated[Annotated[Model, Tag("Model")] | Annotated[Outside, Tag("Outside")], Discriminator(_member_kind)]
MemberName = Annotated[str, StringConstraints(pattern=r"^\w[\w-]{0,59}$")]
