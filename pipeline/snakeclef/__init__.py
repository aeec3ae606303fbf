"""Name a species from photos: `run` trains, and `load` opens what was exported."""

from snakeclef.api import load, run

__all__ = ["load", "run"]
