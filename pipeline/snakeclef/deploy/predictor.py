"""An exported model's logits for some photos: all of them, or the most useful that a deadline allows."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from PIL import Image

from snakeclef.config.member import MemberConfig
from snakeclef.console import progress
from snakeclef.deploy.bundle import GRAPH, LOCATOR_CLASSES, WEIGHTS, Bundle, OpenSet
from snakeclef.errors import Stopped
from snakeclef.scoring.observations import Source, in_batches
from snakeclef.scoring.open_set import MEASURES, NOTHING_SHOWN
from snakeclef.stopping import Stop
from snakeclef.tables.queries import Query
from snakeclef.views.cutting import view_box
from snakeclef.views.pooling import PooledLogits, finite_half

if TYPE_CHECKING:
    from snakeclef.deploy.onnx_runtime import OnnxRuntime
    from snakeclef.vision.inference.exported import TorchRuntime

PATCH_PIXELS = 14**2
FIRST_TRY = 2  # observations, from which the rate is first measured
MAP_SIDE = 64


@dataclass
class ExportedNetwork:
    """One pass over a view, with a head for each of `members`. It is loaded when it is first needed, and then kept."""

    members: list[str]  # none for a locator
    config: MemberConfig
    folders: list[Path]  # one for each head
    classes: list[str]
    weights: Path
    own_blocks: int = 0  # the last blocks, which the members do not share
    locator: "ExportedNetwork | None" = None
    open_set: OpenSet | None = None  # if one of these networks judges whether a photo is familiar

    @cached_property
    def runtime(self) -> "OnnxRuntime | TorchRuntime":
        if self.weights.name != WEIGHTS:
            from snakeclef.deploy.onnx_runtime import OnnxRuntime

            return OnnxRuntime.load(self.config, self.folders[0] / GRAPH)
        from snakeclef.vision.inference.exported import TorchRuntime

        return TorchRuntime.load(self.config, self.classes, self.folders, self.own_blocks, locates=not self.members)

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(self.members)) or "the locator"

    @cached_property
    def size(self) -> int:
        return self.weights.stat().st_size

    @property
    def cost(self) -> float:
        """Of one view, in no unit."""
        return self.size * min(self.config.model.size**2, (self.config.tta.patches or inf) * PATCH_PIXELS)

    def locate(self, folder: Path, photos: pd.DataFrame, stop: Stop) -> np.ndarray:
        """As a locator: its attention, [photos, side, side]."""
        parts = self.runtime.run(folder, photos, ["whole"], None, stop, "")
        return np.concatenate([attention[:, 0, 0] for _, attention, _, _ in parts])


def exported_networks(bundle: Bundle) -> list[ExportedNetwork]:
    settings = {folder: (member, config) for member, config, folder in bundle.networks}
    locators, networks = dict[str, ExportedNetwork](), []
    for folders, own_blocks in bundle.passes:
        members, config = [settings[folder][0] for folder in folders], settings[folders[0]][1]
        if (place := config.tta.locator) not in locators and config.tta.needs_locator(config.tta.view_names):
            weights = bundle.folder / place / bundle.weights_name
            locators[place] = ExportedNetwork([], config.locator, [bundle.folder / place], LOCATOR_CLASSES, weights)
        open_set = bundle.open_set if bundle.open_set and bundle.open_set.network in folders else None
        weights, classes = folders[0] / bundle.weights_name, bundle.classes.tolist()
        networks.append(
            ExportedNetwork(members, config, folders, classes, weights, own_blocks, locators.get(place), open_set)
        )
    return networks


def where_it_looks(networks: list[ExportedNetwork], photo: Image.Image) -> np.ndarray | None:
    """A coarse map over the whole photo: [64, 64], from 0 to 1. None if no network shows one.

    It is the locator's attention if a member zooms. Otherwise it is one member's class attention or class activation
    map in the whole or the centre view, and 0 outside that view.
    """
    locators = [(entry.locator, "whole") for entry in networks if entry.locator]
    others = [(entry, "whole" if "whole" in entry.config.tta.view_names else "centre") for entry in networks]
    for entry, view in locators or others:
        if (heat := entry.runtime.map_of(photo, view)) is not None:
            box = MAP_SIDE * np.divide(view_box(photo, entry.config, view, None), photo.size * 2)
            (left, top), (right, bottom) = np.floor(box[:2]).astype(int), np.ceil(box[2:]).astype(int)
            whole = Image.new("F", (MAP_SIDE, MAP_SIDE))
            part = Image.fromarray(heat / max(float(heat.max()), 1e-30))
            whole.paste(part.resize((right - left, bottom - top), Image.Resampling.BILINEAR), (left, top))
            return np.asarray(whole)
    return None


@dataclass
class Predictor:
    networks: list[ExportedNetwork]
    query: Query
    deadline: float = inf

    def __post_init__(self) -> None:
        photos = len(self.query.photos)
        self.pooled = [  # by network and member
            [PooledLogits.empty(entry.config.model, photos, len(entry.classes)) for _ in entry.members]
            for entry in self.networks
        ]
        self.wanted_views = [len(entry.config.tta.view_names) for entry in self.networks]
        self.unreadable = np.zeros(photos, bool)
        self.measures = np.full((photos, MEASURES), np.nan)  # of familiarity
        self.attention: dict[Path, dict[int, np.ndarray]] = {}  # by locator and photo

    @property
    def views(self) -> np.ndarray:
        """[networks, photos]: how many views each has seen."""
        return np.stack([pooled[0].views for pooled in self.pooled])

    def predict_all(self) -> None:
        for place, entry in enumerate(self.networks):
            self._predict(place, np.arange(len(self.query.photos)), entry.config.tta.view_names, entry.name)
            if len(self.networks) > 1 and self.query.form and entry.runtime.is_on_gpu:
                del entry.runtime  # to leave the GPU to the next

    def within_time(self, margins: Callable[[], pd.Series]) -> None:
        """One view by the cheapest network for every observation, then for every photo. Then all that remains, for
        the observations in most doubt. `margins` gives, by observation id, how far the best class leads so far."""
        owners = self.query.photos["observation_id"]
        cheapest = int(np.argmin([entry.cost for entry in self.networks]))
        first_view = {cheapest: self.networks[cheapest].config.tta.view_names[:1]}
        rest = {place: entry.config.tta.view_names[place == cheapest :] for place, entry in enumerate(self.networks)}
        firsts_first = np.argsort(owners.duplicated().to_numpy(), kind="stable")
        with suppress(Stopped):
            began = time.perf_counter()
            _ = self.networks[cheapest].runtime
            load_pace = (time.perf_counter() - began) / self.networks[cheapest].size
            pace = self._in_turn(list(firsts_first[:, None]), first_view, 0, "first view")
            if rest := {place: views for place, views in rest.items() if views}:
                doubtful = margins().sort_values(kind="stable").index
                rest = {place: views for place, views in rest.items() if self._loads_in_time(place, load_pace)}
                photos_of = owners.groupby(owners).indices
                self._in_turn([np.asarray(photos_of[owner]) for owner in doubtful], rest, pace, "uncertain photos")

    def _loads_in_time(self, place: int, load_pace: float) -> bool:
        entry = self.networks[place]
        has_time = load_pace * entry.size < (self.deadline - time.time()) / 2
        return "runtime" in vars(entry) or (has_time and entry.runtime is not None)

    def seen_whole(self) -> pd.Series:
        """By observation id: whether every network saw every view of its readable photos."""
        is_done = np.equal(self.views.T, self.wanted_views).all(1) | self.unreadable
        return pd.Series(is_done).groupby(self.query.photos["observation_id"].to_numpy()).all()

    def familiarity(self) -> pd.DataFrame:
        """By observation id: the mean of its photos' measures, or NaN where none was taken."""
        return pd.DataFrame(self.measures).groupby(self.query.photos["observation_id"].to_numpy()).mean()

    def sources(self) -> list[Source]:
        return [
            Source(member, pd.Index(np.flatnonzero(pooled.views)), partial(_logits, pooled))
            for entry, theirs in zip(self.networks, self.pooled, strict=True)
            for member, pooled in zip(entry.members, theirs, strict=True)
        ]

    @property
    def share_done(self) -> float:
        costs = np.array([entry.cost for entry in self.networks])
        return float(costs @ self.views[:, ~self.unreadable].mean(1) / (costs @ self.wanted_views))

    def _in_turn(self, groups: list[np.ndarray], work: dict[int, tuple[str, ...]], pace: float, label: str) -> float:
        """Give each group of photos all the work, while time allows. The pace is seconds for a unit of cost."""
        cost = sum(self.networks[place].cost * len(views) for place, views in work.items())
        ends, done, count = np.cumsum([len(group) for group in groups]), 0, FIRST_TRY
        with progress(label, int(ends[-1])) as bar:
            while done < len(groups):
                # Half of what should fit, since the pace is an estimate; and growing, since the estimate improves.
                fitting = (self.deadline - time.time()) / max(pace * cost, 1e-9) / 2
                last = int(np.searchsorted(ends, (ends[done - 1] if done else 0) + fitting, "right"))
                count = min(count, last - done)
                if count < 1:
                    raise Stopped
                rows = np.concatenate(groups[done : done + count])
                seconds = sum(self._predict(place, rows, views, "") for place, views in work.items())
                pace, done, count = seconds / len(rows) / cost, done + count, 4 * count
                bar.update(len(rows))
        return pace

    def _locate(self, locator: ExportedNetwork, rows: np.ndarray, stop: Stop) -> np.ndarray:
        known = self.attention.setdefault(locator.folders[0], {})
        if len(new := np.setdiff1d(rows, list(known))):
            known |= dict(zip(new, locator.locate(self.query.folder, self.query.photos.iloc[new], stop), strict=True))
        return np.stack([known[row] for row in rows])

    def _predict(self, place: int, rows: np.ndarray, views: Sequence[str], label: str) -> float:
        """Return the seconds that it took, loading aside."""
        entry, stop = self.networks[place], Stop(self.deadline)
        locator = entry.locator if entry.config.tta.needs_locator(views) else None
        runtime, _, began = entry.runtime, locator and locator.runtime, time.perf_counter()
        photos, attention = self.query.photos.iloc[rows], self._locate(locator, rows, stop) if locator else None
        heads, classes = self.pooled[place][0].sums.shape[1:]
        open_set = entry.open_set if views[0] == entry.config.tta.view_names[0] else None
        first_views: dict[int, np.ndarray] = {}
        is_blank = np.zeros(len(rows), bool)
        try:
            for chunk, outputs, failed, blank in runtime.run(self.query.folder, photos, views, attention, stop, label):
                self.unreadable[rows[chunk]], is_blank[chunk], read = failed, blank, rows[chunk][~failed]
                logits, features = np.split(outputs[~failed], [heads * classes], axis=3)  # [photos, views, members, :]
                for number, (member, pooled) in enumerate(zip(entry.members, self.pooled[place], strict=True)):
                    # Rounded as the pipeline stores them, so that the two agree.
                    pooled.add(read, finite_half(logits[:, :, number], member).reshape(-1, len(views), heads, classes))
                if open_set:
                    judged = features[:, 0, entry.folders.index(open_set.network)].copy()
                    first_views |= dict(zip(read, judged, strict=True))
        finally:  # Once, at the end: NumPy's threads spin after each product, and would slow the network's.
            if open_set and first_views:
                self.measures[list(first_views)] = open_set.gallery.measures(np.stack(list(first_views.values())))
                self.measures[rows[is_blank]] = NOTHING_SHOWN
        return time.perf_counter() - began


def _logits(pooled: PooledLogits) -> Iterator[np.ndarray]:
    return map(pooled.logits, in_batches(np.flatnonzero(pooled.views)))
