"""A program that imports snakeclef keeps its own settings."""

import os
import subprocess
import sys

import pytest

from helpers import ROOT

HOST = """
import logging, os, signal, sys
import cv2, torch, torch.distributed.run, timm.optim
from PIL import Image, ImageFile

loggers = [logging.getLogger(name) for name in list(logging.root.manager.loggerDict)]
Image.init()
cv2.setNumThreads(3)

def settings():
    return {
        "Pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, set(Image.OPEN)),
        "OpenCV": cv2.getNumThreads(),
        "torch": (torch.backends.cudnn.benchmark, torch.nn.Module.load_state_dict),
        "compiler": (torch._dynamo.config.cache_size_limit, torch._dynamo.config.suppress_errors),
        "environment": {name: value for name, value in os.environ.items() if not name.startswith("KMP_")},
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "loggers": [(logger.level, logger.disabled) for logger in loggers],
    }

before = settings()
import snakeclef
snakeclef.run("data", "tiny.toml", "out", {"hardware.processes": int(sys.argv[1])}, export="model")
generator = torch.get_rng_state()
assert len(snakeclef.load("model").identify(sys.argv[2])) == 5
assert torch.get_rng_state().equal(generator)
changed = {name: (before[name], value) for name, value in settings().items() if value != before[name]}
assert not changed, changed
"""


@pytest.mark.parametrize("processes", [1, 2])
def test_training_and_identifying_leave_the_hosts_globals_alone(project, processes):
    command = [sys.executable, "-c", HOST, str(processes), str(project.photo("test", 0))]
    environment = {"PYTHONPATH": str(ROOT / "pipeline"), "PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": ""}
    host = subprocess.run(command, cwd=project.folder, env=environment, capture_output=True, text=True)
    assert host.returncode == 0, host.stderr
