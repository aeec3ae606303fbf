"""A member's settings, in groups, each with its default and its help. `paper` spells out the paper's values."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import ConfigDict, Field, StrictBool, StringConstraints, model_serializer, model_validator

from snakeclef.config.base import Config
from snakeclef.config.pim import PimConfig

View = Literal[
    "centre", "top-left", "top-right", "bottom-left", "bottom-right",
    "centre-flip", "top-left-flip", "top-right-flip", "bottom-left-flip", "bottom-right-flip",
    "whole", "whole-flip", "zoom", "zoom-flip",
]  # fmt: skip
ViewSet = Literal["centre", "flip", "pair", "five-crop", "ten-crop", "zoom"]
FIVE_CROPS: tuple[View, ...] = ("centre", "top-left", "top-right", "bottom-left", "bottom-right")
VIEW_SETS: dict[str, tuple[str, ...]] = {
    "centre": ("centre",),
    "flip": ("centre", "centre-flip"),
    "pair": ("top-left", "bottom-right-flip"),
    "five-crop": FIVE_CROPS,
    "ten-crop": (*FIVE_CROPS, *(f"{view}-flip" for view in FIVE_CROPS)),
    "zoom": ("zoom",),
}

TrainingStep = Literal["cache features", "fit head", "fine-tune", "retrain classifier"]


class Phase(Config):
    """A stretch at a smaller size, at the start of training."""

    share: float = Field(gt=0, le=1)
    """Its share of the epochs, to the nearest whole epoch."""
    size: int = Field(ge=16)
    """The input's side, up to the member's own."""


class Transform(Config):
    """An albumentations transform. Every other key is an argument of it."""

    model_config = ConfigDict(extra="allow")
    name: str
    p: float | None = Field(default=None, ge=0, le=1)
    transforms: tuple["Transform", ...] = ()  # what a OneOf or SomeOf chooses from


class ModelConfig(Config):
    """The architecture."""

    backbone: str
    """Any timm name."""
    size: int = Field(default=224, ge=16, le=2048)
    """The input's side, in pixels."""
    pool: Literal["default", "mean"] = "default"
    """`mean` gives a ViT the mean of its patch tokens, then a fresh LayerNorm."""
    head: Literal["linear", "pim"] = "linear"
    """The classifier on the backbone: a linear layer, or the plug-in module."""
    pim: PimConfig = PimConfig()
    """The plug-in module's settings."""

    @property
    def head_names(self) -> tuple[str, ...]:
        if self.head == "linear":
            return ("linear",)
        maps = "map-1", "map-2", "map-3", "map-4"
        return maps if self.pim.combiner == "none" else (*maps, "combiner")

    @property
    def predicting_head(self) -> str:
        return self.pim.predict if self.head == "pim" else "linear"


class StartConfig(Config):
    """The weights that training starts from."""

    pretrained: bool = True
    """Start from the backbone's published weights."""
    weights: Path | None = None
    """Start from this local checkpoint, in place of the download."""
    start_from: str | None = None
    """Start from the trained weights of this earlier member, of the same backbone and folds."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Decides the head's initial weights, the order of the photos and every augmentation."""


class StepsConfig(Config):
    """Which steps train the member. `MemberConfig.training_steps` puts them in order."""

    frozen: bool = False
    """Keep the backbone as it is, and cache its outputs. There is no augmentation, and a head is fitted in seconds."""
    tuned_blocks: int = Field(default=0, ge=0)
    """For a frozen ViT: train this many last blocks with the head, on cached tokens."""
    head_first: bool = True
    """LP-FT: before fine-tuning, fit the head, linear or PIM, on the frozen pretrained backbone, if there is one."""
    head_first_penalty: float = Field(default=0.2, gt=0)
    """The L2 penalty of that linear head. Fine-tuning starts from it, so a change retrains the backbone."""
    head_last: bool = True
    """Classifier retraining (cRT): after fine-tuning, fit the linear head again on un-augmented photos."""
    head_penalty: float = Field(default=0.2, gt=0)
    """The L2 penalty of a frozen member's head, and of classifier retraining (`head_last`)."""


class TrainingConfig(Config):
    """Fine-tuning's schedule and optimiser."""

    epochs: int = Field(default=10, ge=1)
    """Passes over the training photos."""
    phases: tuple[Phase, ...] = ()
    """Progressive resizing, such as `[{share = 0.7, size = 256}]`. The epochs that remain have the full size."""
    batch: int = Field(default=64, ge=2)
    """The total batch, over all GPUs and accumulated steps."""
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
    """EMA: end with a moving average of the weights, whose window is this share of the run. 0 for none."""
    weight_decay: float = Field(default=0.05, ge=0)
    """Biases, norms, the class token and the position embedding get none."""
    clip_gradient: float | None = Field(default=None, gt=0)
    """The largest gradient norm."""
    drop_path: float = Field(default=0.0, ge=0, lt=1)
    """Stochastic depth at the last block."""


class LossConfig(Config):
    """The loss."""

    loss: Literal["elal", "cross-entropy", "seesaw"] = "elal"
    """ELAL shifts the logits by each class's effective size, in training only. Seesaw spares rarer classes."""
    beta: float = Field(default=1 - 1e-6, ge=0, lt=1)
    """ELAL's β. At 0 it is cross-entropy; near 1, logit adjustment."""
    tau: float = Field(default=1.0, ge=0)
    """ELAL's τ, the strength of the shift."""
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    """The share of each target that is spread over all classes."""


class AugmentationConfig(Config):
    """Augmentation in fine-tuning."""

    crop_area: float = Field(default=0.35, gt=0, le=1)
    """The least area of the random crop. At 1 there is none, and training sees the centre view."""
    zoom: float = Field(default=0.0, ge=0, le=1)
    """The chance that the crop is taken from around the subject. At 1, heads are fitted on the zoomed view too."""
    flip: float = Field(default=0.5, ge=0, le=1)
    """The chance of a horizontal flip."""
    blur: float = Field(default=0.0, ge=0, le=1)
    """The chance of a Gaussian blur."""
    transforms: tuple[Transform, ...] = ()
    """More albumentations transforms, after the crop and flip: `[{name = "ColorJitter", hue = 0.05, p = 0.5}]`."""
    randaugment: str = Field(default="", pattern=r"^(rand(-(m|n|mmax|inc)\d+|-(mstd|p)\d+(\.\d+)?)*)?$")
    """timm's RandAugment, such as `rand-m9-mstd0.5-inc1`. Empty for none."""
    erasing: float = Field(default=0.0, ge=0, le=1)
    """The chance that a rectangle is replaced by noise."""
    mixup: float = Field(default=0.0, ge=0)
    """Mixup's alpha; 0 for none."""
    cutmix: float = Field(default=0.0, ge=0)
    """CutMix's alpha; 0 for none. With both, each batch gets one of the two."""
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    """Of the random crop and of RandAugment. `bilinear` loads a quarter faster."""
    shrink: StrictBool | Annotated[int, Field(ge=32)] = True
    """Shrink large training photos once, if the disk has room: to this short side, or to what the least crop needs."""


class TtaConfig(Config):
    """The views of a photo in prediction."""

    views: ViewSet | Annotated[tuple[View, ...], Field(min_length=1)] = "pair"
    """The views whose logits are averaged: `centre`, `flip`, `pair`, `five-crop`, `ten-crop`, `zoom`, or a list."""
    crop_fraction: float = Field(default=0.875, ge=0.25, le=1)
    """For the views, the short side is resized to `size / crop_fraction`."""
    squash: bool = False
    """Resize photos to a square of `size / crop_fraction`. Training then crops `size` from it at random."""
    merge_tokens: bool = False
    """In prediction, a plain ViT merges half of its patches for its last third. Other backbones ignore it."""
    patches: int | None = Field(default=None, ge=1)
    """A plain ViT sees only this many patches of a view: those on the subject. A frozen one also trains on them."""
    locator: str = "vit_small_patch14_dinov2.lvd142m"
    """The pretrained ViT whose attention finds the subject, for `zoom` and `patches`."""
    locator_size: int = Field(default=126, ge=16, le=448)
    """The side of the locator's input. A larger one finds smaller subjects."""

    @property
    def view_names(self) -> tuple[str, ...]:
        return VIEW_SETS[self.views] if isinstance(self.views, str) else tuple(dict.fromkeys(self.views))

    def needs_locator(self, views: Iterable[str]) -> bool:
        return bool(self.patches) or any(view.startswith("zoom") for view in views)


GROUPS: dict[str, type[Config]] = {
    "model": ModelConfig, "start": StartConfig, "steps": StepsConfig, "training": TrainingConfig,
    "criterion": LossConfig, "augmentation": AugmentationConfig, "tta": TtaConfig,
}  # fmt: skip


class MemberConfig(Config):
    """A member that is trained here. It is read and written flat: `epochs` in TOML is `training.epochs` in code."""

    # The brackets keep a recipe from naming a group.
    model_config = ConfigDict(alias_generator=lambda name: f"({name})" if name in GROUPS else name)
    model: ModelConfig
    start: StartConfig
    steps: StepsConfig
    training: TrainingConfig
    criterion: LossConfig
    augmentation: AugmentationConfig
    tta: TtaConfig
    folds: tuple[Annotated[int, Field(ge=0)], ...] | Literal["all"] = (0,)
    """A model is trained for each fold named, and validated on it. `"all"` is every fold; `[]` trains on all data."""
    final_fit: bool = False
    """Also train a model on all the data. It alone predicts the test, with post-processing tuned on the folds."""
    distil: bool = False
    """Train last, as a student of the other members: on their predictions as well as on the labels."""
    weight: float = Field(default=1.0, gt=0)
    """The member's weight in the ensemble, and where tuning starts from."""
    max_photos: int | None = Field(default=None, ge=1)
    """Leave this member out when the data has more photos than this."""
    min_side: int | None = Field(default=None, ge=1)
    """Leave this member out when the training photos' median short side is below this."""
    max_side: int | None = Field(default=None, ge=1)
    """Leave this member out when that side is above this."""
    needs_bf16: bool = False
    """Leave this member out on a CPU without bf16, where it would take three times as long."""

    @model_validator(mode="before")
    @classmethod
    def _group(cls, flat: Any) -> Any:
        if not isinstance(flat, dict):
            return flat
        rest = dict(flat)
        groups = {
            f"({name})": {key: rest.pop(key) for key in flat if key in group.model_fields}
            for name, group in GROUPS.items()
        }
        return rest | groups

    @model_serializer(mode="wrap")
    def _flatten(self, dump: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        rest = dump(self)
        return {key: value for name in GROUPS for key, value in rest.pop(name, {}).items()} | dict(rest)

    def replace(self, **settings: object) -> Self:
        return self.model_validate(self.model_dump() | settings)

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        frozen, is_pim, start, pixels = self.steps.frozen, self.model.head == "pim", self.start, self.augmentation
        if not is_pim and self.model.pim != PimConfig():
            raise ValueError('the pim settings need head = "pim"')
        if frozen and is_pim:
            raise ValueError("the plug-in module trains with its backbone, so it cannot be frozen")
        if self.steps.tuned_blocks and not frozen:
            raise ValueError("tuned_blocks needs frozen = true")
        if frozen and not (start.pretrained or start.weights):
            raise ValueError("a frozen member needs pretrained weights, or a weights file")
        if self.is_linear_probe and self.criterion.loss == "seesaw":
            raise ValueError("a fitted head takes elal or cross-entropy, since seesaw has no minimum to find")
        if (self.training.phases or self.tta.merge_tokens) and (frozen or is_pim):
            raise ValueError("phases and merge_tokens need a member that is not frozen, and has a linear head")
        if sum(phase.share for phase in self.training.phases) > 1 + 1e-9:
            raise ValueError("the phases' shares add up to more than 1")
        if start.start_from and (frozen or start.weights):
            raise ValueError("start_from needs a member that is not frozen, and has no weights file")
        if frozen and (pixels.erasing or pixels.cutmix or pixels.randaugment or pixels.blur or pixels.transforms):
            raise ValueError("a frozen member sees no pixels in training, so it takes no augmentation of them")
        if frozen and pixels.zoom not in (0, 1):
            raise ValueError("a frozen member trains on one view of each photo, so its zoom is 0 or 1")
        if is_pim and self.tta.patches:
            raise ValueError("the plug-in module needs whole maps, so it takes no patches setting")
        return self

    @property
    def training_steps(self) -> tuple[TrainingStep, ...]:
        if self.steps.frozen:
            return "cache features", "fine-tune" if self.steps.tuned_blocks else "fit head"
        start = self.start
        head_first = self.steps.head_first and (start.pretrained or start.weights) and not start.start_from
        if self.model.head == "pim":
            return ("fit head", "fine-tune") if head_first else ("fine-tune",)
        steps: tuple[TrainingStep, ...] = ("cache features", "fit head", "fine-tune") if head_first else ("fine-tune",)
        return (*steps, "retrain classifier") if self.steps.head_last else steps

    @property
    def is_linear_probe(self) -> bool:
        """Only a head is trained, and stored."""
        return self.training_steps[-1] == "fit head"

    @property
    def trains_on_views(self) -> bool:
        """Fine-tuning sees photos as `crop_fraction` resizes them, and not a random crop of the original."""
        return self.steps.frozen or self.tta.squash or self.augmentation.crop_area == 1

    @property
    def training_view(self) -> str:
        """The one that heads are fitted on."""
        return "zoom" if self.augmentation.zoom == 1 else "centre"

    @property
    def trains_with_locator(self) -> bool:
        return bool(self.augmentation.zoom or (self.steps.frozen and self.tta.patches))

    @property
    def uses_locator(self) -> bool:
        return self.trains_with_locator or self.tta.needs_locator(self.tta.view_names)

    @property
    def locator(self) -> Self:
        return self.model_validate({"backbone": self.tta.locator, "size": self.tta.locator_size, "crop_fraction": 1})

    def size_in(self, epoch: int) -> int:
        end = 0.0
        for phase in self.training.phases:
            end += phase.share * self.training.epochs
            if epoch + 0.5 <= end:
                return min(phase.size, self.model.size)
        return self.model.size


class ExternalMember(Config):
    """A member that is a file of predictions from elsewhere."""

    scores: Path
    """Parquet or CSV: `file_path`, then each class's probability or logit. Labelled rows are taken as out-of-fold."""
    weight: float = Field(default=1.0, gt=0)
    """The member's weight in the ensemble, and where tuning starts from."""


def _member_kind(member: Any) -> str:
    return (
        "(external)"
        if isinstance(member, ExternalMember) or (isinstance(member, dict) and "scores" in member)
        else "(trained)"
    )


Member = Annotated[
    Annotated[MemberConfig, pydantic.Tag("(trained)")] | Annotated[ExternalMember, pydantic.Tag("(external)")],
    pydantic.Discriminator(_member_kind),
]
MemberName = Annotated[str, StringConstraints(pattern=r"^\w[\w-]{0,59}$")]
