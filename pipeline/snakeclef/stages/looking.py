"""An exported model's logits for some photos: all of them, or the most useful that a deadline allows."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.console import progress
from snakeclef.errors import Stopped
from snakeclef.members import Model
from snakeclef.scoring.heads import head_choices
from snakeclef.scoring.observations import Source
from snakeclef.scoring.open_set import MEASURES, NOTHING_SHOWN, Gallery
from snakeclef.settings import Hardware
from snakeclef.stages.exported import Exported
from snakeclef.stopping import Stop
from snakeclef.tables.queries import Query
from snakeclef.vision.exporting import BACKBONE, load_network
from snakeclef.vision.inference import chunks, finite_half, infer
from snakeclef.vision.loading import forgiving_views
from snakeclef.vision.machine import Machine
from snakeclef.vision.network import Network, WithFeatures
from snakeclef.vision.world import join_world

FIRST_TRY = 2  # observations, from which the rate is first measured
FEWER_THAN_WORKERS_REPAY = 16  # photos


@dataclass
class Viewer:
    """One network, loaded when it is first needed."""

    member: str
    model: Model
    folder: Path
    classes: list[str]
    gallery: Gallery | None = None  # for the one network that judges whether a photo is familiar

    @cached_property
    def network(self) -> Network:
        return load_network(self.model, self.classes, self.folder, join_world().device)

    @cached_property
    def size(self) -> int:
        return (self.folder / BACKBONE).stat().st_size

    @property
    def cost(self) -> float:
        """Of one view, in no unit."""
        return self.size * self.model.size**2


def viewers(exported: Exported) -> list[Viewer]:
    galleries = {exported.open_set.network: exported.open_set.gallery} if exported.open_set else {}
    return [
        Viewer(member, model, folder, exported.classes.tolist(), galleries.get(folder))
        for member, model, folder in exported.models
    ]


@dataclass
class Looking:
    viewers: list[Viewer]
    query: Query
    deadline: float = float("inf")
    # For each viewer: the sum of the logits [photos, heads, classes], and the count of the views in it [photos].
    sums: list[np.ndarray] = field(init=False)
    views: list[np.ndarray] = field(init=False)

    def __post_init__(self) -> None:
        photos = len(self.query.photos)
        shapes = [(photos, len(viewer.model.head_names), len(viewer.classes)) for viewer in self.viewers]
        self.sums = [np.zeros(shape, np.float32) for shape in shapes]
        self.views = [np.zeros(photos, int) for _ in shapes]
        self.unreadable = np.zeros(photos, bool)
        self.measures = np.full((photos, MEASURES), np.nan)  # of familiarity

    def at_everything(self) -> None:
        for place, viewer in enumerate(self.viewers):
            self._look(place, np.arange(len(self.query.photos)), viewer.model.view_names, viewer.member)
            if len(self.viewers) > 1 and self.query.form:
                del viewer.network  # to leave the card to the next

    def within_time(self, margins: Callable[[], pd.Series]) -> None:
        """One view by the cheapest network for every observation, then for every photo. Then all that remains, for
        the observations in most doubt. `margins` gives, by observation id, how far the best class leads so far."""
        owners = self.query.photos["observation_id"]
        cheapest = int(np.argmin([viewer.cost for viewer in self.viewers]))
        glance = [(cheapest, self.viewers[cheapest].model.view_names[:1])]
        rest = [(place, viewer.model.view_names[place == cheapest :]) for place, viewer in enumerate(self.viewers)]
        firsts_first = np.argsort(owners.duplicated().to_numpy(), kind="stable")
        with suppress(Stopped):
            began = time.perf_counter()
            _ = self.viewers[cheapest].network
            load_pace = (time.perf_counter() - began) / self.viewers[cheapest].size
            pace = self._in_turn(list(firsts_first[:, None]), glance, 0, "a first look")
            if rest := [(place, views) for place, views in rest if views]:
                doubtful = margins().sort_values(kind="stable").index
                rest = [(place, views) for place, views in rest if self._loads_in_time(place, load_pace)]
                photos_of = owners.groupby(owners).indices
                self._in_turn([np.asarray(photos_of[owner]) for owner in doubtful], rest, pace, "those in doubt")

    def _loads_in_time(self, place: int, load_pace: float) -> bool:
        viewer = self.viewers[place]
        has_time = load_pace * viewer.size < (self.deadline - time.time()) / 2
        return "network" in vars(viewer) or (has_time and viewer.network is not None)

    def seen_whole(self) -> pd.Series:
        """By observation id: whether every network saw every view of its readable photos."""
        done = [views == len(viewer.model.view_names) for viewer, views in zip(self.viewers, self.views, strict=True)]
        return (
            pd.Series(np.all(done, 0) | self.unreadable).groupby(self.query.photos["observation_id"].to_numpy()).all()
        )

    def familiarity(self) -> pd.DataFrame:
        """By observation id: the mean of its photos' measures, or NaN where none was taken."""
        return pd.DataFrame(self.measures).groupby(self.query.photos["observation_id"].to_numpy()).mean()

    def sources(self) -> list[Source]:
        return [
            Source(viewer.member, pd.Index(np.flatnonzero(self.views[place])), partial(self._logits, place))
            for place, viewer in enumerate(self.viewers)
        ]

    @property
    def share_done(self) -> float:
        costs, readable = np.array([viewer.cost for viewer in self.viewers]), ~self.unreadable
        done = costs @ [views[readable].mean() for views in self.views]
        return float(done / (costs @ [len(viewer.model.view_names) for viewer in self.viewers]))

    def _logits(self, place: int) -> Iterator[np.ndarray]:
        model, views = self.viewers[place].model, self.views[place]
        seen = np.flatnonzero(views)
        for rows in (seen[chunk.start : chunk.stop] for chunk in chunks(len(seen))):
            means = self.sums[place][rows] / views[rows, None, None].astype(np.float32)
            yield head_choices(means, model.head_names)[model.answering_head]

    def _in_turn(
        self, groups: list[np.ndarray], work: list[tuple[int, tuple[str, ...]]], pace: float, label: str
    ) -> float:
        """Give each group of photos all the work, while time allows. The pace is seconds for a unit of cost."""
        cost = sum(self.viewers[place].cost * len(views) for place, views in work)
        ends, done, count = np.cumsum([len(group) for group in groups]), 0, FIRST_TRY
        with progress(label, int(ends[-1])) as bar:
            while done < len(groups):
                # Half of what should fit, since the pace is a guess; and growing, since the guess improves.
                fitting = (self.deadline - time.time()) / max(pace * cost, 1e-9) / 2
                count = min(
                    count, int(np.searchsorted(ends, (ends[done - 1] if done else 0) + fitting, "right")) - done
                )
                if count < 1:
                    raise Stopped
                rows = np.concatenate(groups[done : done + count])
                seconds = sum(self._look(place, rows, views, "") for place, views in work)
                pace, done, count = seconds / len(rows) / cost, done + count, 4 * count
                bar.update(len(rows))
        return pace

    def _look(self, place: int, rows: np.ndarray, views: Sequence[str], label: str) -> float:
        """Return the seconds that it took, loading aside."""
        viewer, machine = self.viewers[place], Machine(join_world(), Hardware(), Stop(self.deadline))
        if len(rows) < FEWER_THAN_WORKERS_REPAY:
            machine = replace(machine, settings=Hardware(workers=0))
        items, failed, blank = forgiving_views(self.query.folder, self.query.photos.iloc[rows], viewer.model, views)
        network, began = viewer.network, time.perf_counter()
        heads, classes = self.sums[place].shape[1:]
        for chunk, outputs in infer(WithFeatures(network), items, chunks(len(rows)), machine, label):
            logits, features = np.split(outputs, [heads * classes], axis=2)
            # Rounded as the pipeline stores them, so that the two agree.
            logits = finite_half(logits, viewer.member).reshape(len(chunk), len(views), heads, classes)
            theirs, sound = rows[list(chunk)], ~failed[list(chunk)]
            if viewer.gallery and views[0] == viewer.model.view_names[0]:
                self.measures[theirs[sound]] = viewer.gallery.measures(features[sound, 0])
                self.measures[theirs[blank[list(chunk)]]] = NOTHING_SHOWN
            self.sums[place][theirs] += logits.sum(1, dtype=np.float32)
            self.views[place][theirs] += len(views) * sound
            self.unreadable[theirs] = ~sound
        return time.perf_counter() - began
