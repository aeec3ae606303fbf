"""Exit with 0 if this Python meets requirements.txt and the arguments. It imports nothing, so it is quick."""

import re
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path


def numbers(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", text)[:3]]


def is_met(requirement: str) -> bool:
    name, least, *below = re.split(r">=|,<", requirement)
    try:
        installed = numbers(version(name))
    except PackageNotFoundError:
        return False
    return installed >= numbers(least) and all(installed < numbers(bound) for bound in below)


if __name__ == "__main__":
    requirements = Path(__file__).parents[1].joinpath("requirements.txt").read_text().split()
    sys.exit(not (sys.version_info >= (3, 11) and all(map(is_met, requirements + sys.argv[1:]))))
