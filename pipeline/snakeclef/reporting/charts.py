"""The geometry of the report's line charts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 440, 260, 48, 14, 10, 42


@dataclass(frozen=True)
class Axis:
    label: str
    ticks: Sequence[float]
    is_log: bool = False

    @classmethod
    def covering(cls, label: str, values: Sequence[float]) -> "Axis":
        """From zero, in round steps."""
        top = max(max(values, default=1), 1e-6)
        unit = 10 ** math.floor(math.log10(top / 5))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6 >= top)
        return cls(label, [step * tick for tick in range(math.ceil(top / step - 1e-9) + 1)])

    def share(self, value: float) -> float:
        values = self.ticks[0], value, self.ticks[-1]
        low, here, high = map(math.log, values) if self.is_log else values
        return (here - low) / (high - low)


@dataclass(frozen=True)
class Chart:
    across: Axis
    up: Axis
    lines: Mapping[str, Sequence[tuple[float, float]]]
    diagonal: bool = False
    width, height = WIDTH, HEIGHT

    def x(self, value: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * self.across.share(value), 1)

    def y(self, value: float) -> float:
        return round(HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * self.up.share(value), 1)
