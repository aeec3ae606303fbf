"""A recipe's settings around its members, each with its default and its help."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from snakeclef.config.base import Config
from snakeclef.config.member import Member, MemberConfig, MemberName

METRICS = (
    "macro-f1", "accuracy", "balanced-accuracy", "top-K-accuracy", "map@K", "log-loss", "roc-auc", "cost", "venom-cost",
)  # fmt: skip


def metric_name(name: str) -> str:
    if not re.fullmatch("|".join(METRICS).replace("K", r"[1-9]\d{0,2}"), spelt := name.lower().replace("_", "-")):
        raise ValueError(f"the metrics are {', '.join(METRICS)}, with a number for K")
    return spelt


Objective = Annotated[str, AfterValidator(metric_name)]
# A class or a folder may be called 1, which TOML reads as a number.
Name = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int) else value)]
Paths = Annotated[tuple[Name, ...], BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)]


class LayoutConfig(Config):
    """How a folder of data is read."""

    photo_size: Literal["small", "medium", "large"] = "large"
    """Where each photo comes in several sizes, which to read; the nearest that is there."""
    photo_column: str | None = None
    """The column of your own tables that names the photo, if it has no usual name."""
    label_column: str | None = None
    """The column that holds the label, if it has no usual name."""
    observation_column: str | None = None
    """The column that ties photos of one individual together, if it has no usual name."""
    class_depth: int | None = Field(default=None, ge=1)
    """Take the classes from the folders at this level: 2 in `group/species/photo`. Splits do not count."""
    labels_in_names: bool = False
    """Take the classes from the file names, up to their last number: `cat` in `cat.12.jpg`."""
    single_label: bool = False
    """Take a label such as `rust scab` as one class, although it looks like several."""
    train: Paths = ()
    """Tables or folders to train on, whatever their names. Paths from the data folder; `*` stands for anything."""
    val: Paths = ()
    """Tables or folders that are fold 0."""
    test: Paths = ()
    """Tables or folders of photos to predict. Their labels are only scored."""
    ignore: Paths = ()
    """Tables or folders to pass over."""


class DataConfig(LayoutConfig):
    max_bad_photos: float = Field(default=0.02, ge=0, le=1)
    """The share of the train photos, and of the test photos, that may be missing or unreadable."""
    sample: str | None = None
    """The sample submission, as a path from the data folder."""
    positive_class: Name | None = None
    """The class whose probability a submission with one probability holds. Unset: 1, or the one in its header."""
    costs: Path | None = None
    """A CSV with a row for each true class and a column for each predicted one: what that prediction costs."""
    venom: Path | None = None
    """A CSV of `class_id` and `MIVS` (1: its bite is medically important). Unset: `venomous_status_list.csv`."""
    synthetic: bool = False
    """Generate the data, unless `--data` names some."""


class ExtraConfig(LayoutConfig):
    """Extra data: it trains, but is never validated on or counted in the priors."""

    path: Path
    """A folder in any layout, or a table beside its photos. The settings that read `[data]` apply here too."""


class PseudoLabelsConfig(Config):
    rounds: int = Field(default=0, ge=0, le=10)
    """How often the members train again, with the ensemble's predictions for the unlabelled photos as targets."""
    photos: Path | None = None
    """The unlabelled photos: a folder, or a table with their metadata. Unset: the test photos, if there are rounds."""


class FoldsConfig(Config):
    count: int = Field(default=5, ge=2, le=100)
    """How many folds."""
    group_by: str = "observation_id"
    """Photos that share this column's value stay in one fold. An observation always does."""
    seed: int = Field(default=0, ge=0)
    """Another seed gives another split."""
    file: Path | None = None
    """Your own folds, as a CSV with `file_path` and `fold`. It is never written to."""


class PriorsConfig(Config):
    kind: Literal["smoothed", "masks"] = "smoothed"
    """`masks` is the paper's whole way: a class never seen with a value is ruled out, and nothing is tuned."""
    fields: tuple[str, ...] | None = None
    """The metadata columns to use. Unset: coordinates, dates, a `code` of countries, and SnakeCLEF's `endemic`."""
    iso_mapping: bool = True
    """Count the organisers' ISO mapping as evidence for `code`."""
    frequency_power: float | None = Field(default=None, ge=-2, le=2)
    """Probabilities are multiplied by class size to this power. Unset: tuned, or 0 with masks."""


class DecisionsConfig(Config):
    """Post-processing: how logits become predictions."""

    objective: Objective = "macro-f1"
    """The [metric](decisions.md#objectives) to optimise. Unset, the sample submission or `data.costs` decides."""
    tune: bool = True
    """Tune temperatures, ensemble weights, pooling and the priors' strengths on validation data."""
    precision: float = Field(default=0.9, gt=0, lt=1)
    """`identify` says `sure` where validation predictions as confident were right this often."""


class HardwareConfig(Config):
    """How the work is done. A change here retrains nothing."""

    processes: int | None = Field(default=None, ge=1)
    """How many to start through torchrun. Unset: one for each visible GPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` follows what the GPU or CPU does natively."""
    compile: bool | None = None
    """Use torch.compile. Unset: on a GPU that supports it, for runs long enough to repay it."""
    skip_dropped: bool | None = None
    """In a ViT, leave out the work that stochastic depth drops. Unset: unless the member is compiled."""
    card_batch: int | None = Field(default=None, ge=2)
    """The largest micro-batch: the photos on one GPU at once. Unset: as many as fit."""
    checkpoint_activations: bool | None = None
    """Recompute activations to save memory. Unset: only when the GPU needs it."""
    workers: int | None = Field(default=None, ge=0)
    """Loader processes for each rank. Unset: from the cores."""
    checkpoint_minutes: float | None = Field(default=None, ge=0)
    """The time between checkpoints. Unset: 5, or longer where they would hold training up for 2% of the time."""
    limit_minutes: float | None = Field(default=None, gt=0)
    """Save and stop this long after the command began."""


class Recipe(Config):
    data: DataConfig = DataConfig()
    extra: dict[MemberName, ExtraConfig] = Field(default_factory=dict)
    folds: FoldsConfig = FoldsConfig()
    members: dict[MemberName, Member] = Field(min_length=1)
    pseudo_labels: PseudoLabelsConfig = PseudoLabelsConfig()
    priors: PriorsConfig = PriorsConfig()
    decisions: DecisionsConfig = DecisionsConfig()
    hardware: HardwareConfig = HardwareConfig()

    @model_validator(mode="after")
    def _starts_are_earlier_and_alike(self) -> Self:
        earlier: dict[str, dict[str, object]] = {}
        for name, config in self.trained_members.items():
            ours, source = config.model_dump(), config.start.start_from
            if source is not None:
                if source not in earlier or earlier[source]["frozen"]:
                    raise ValueError(f"members.{name}.start_from must name a member above it that is not frozen")
                if earlier[source]["distil"]:
                    raise ValueError(f"members.{name} cannot start from {source}, which is distilled, and trains last")
                # With other folds, the start would have trained on this member's validation photos.
                shared = ["backbone", "pool", "head", "folds", "final_fit"]
                for setting in [*shared, "pim", "size"] if config.model.head == "pim" else shared:
                    if ours[setting] != earlier[source][setting]:
                        raise ValueError(f"members.{name} starts from {source}, so needs the same {setting}")
            earlier[name] = ours
        return self

    @model_validator(mode="after")
    def _added_photos_have_a_use(self) -> Self:
        distilled = [config.distil for config in self.trained_members.values()]
        if not distilled and (self.extra or self.pseudo_labels.rounds):
            raise ValueError("extra data and pseudo-labels need a member that is trained here")
        if distilled and all(distilled):
            raise ValueError("distil needs a teacher: another member that is trained here, and not distilled")
        if self.pseudo_labels.photos and not (self.pseudo_labels.rounds or any(distilled)):
            raise ValueError("pseudo_labels.photos needs pseudo_labels.rounds above 0, or a member with distil = true")
        return self

    @property
    def tunes(self) -> bool:
        return self.decisions.tune and self.priors.kind != "masks"

    @property
    def names_objective(self) -> bool:
        """Masks take the argmax unless it does."""
        return "objective" in self.decisions.model_fields_set

    @property
    def trained_members(self) -> dict[str, MemberConfig]:
        return {name: member for name, member in self.members.items() if isinstance(member, MemberConfig)}
