"""Under torchrun with gloo, any number of processes reaches what one does."""

import shutil
import socket

import numpy as np
import pandas as pd
import pytest
import torch

from helpers import CPU, ROOT, assert_near, finish, machine, member_settings, tiny_config
from snakeclef.vision.models.building import create_network

TORCHRUN = "-m", "torch.distributed.run"
# Crops and flips follow the photo, so they stay on. Mixup and stochastic depth follow the card's batch.
SETTINGS = [*member_settings(views="five-crop"), "hardware.card_batch=4"]


def assert_same_as_one_process(project):
    finish(project.start("-m", "snakeclef", "run", extra=SETTINGS, out="alone"))
    assert_near(project.fine_tuned("alone"), project.fine_tuned())
    one, other = (pd.read_parquet(project.files("logits.parquet", out)[0]) for out in ("alone", "out"))
    assert one["file_path"].tolist() == other["file_path"].tolist()
    assert one["file_path"].is_unique
    np.testing.assert_allclose(one.iloc[:, 1:], other.iloc[:, 1:], atol=1e-2)  # views are stored in half precision
    pd.testing.assert_frame_equal(project.submission(), project.submission("alone"))


def test_two_processes_that_the_stages_start_themselves(project):
    output = finish(project.start("-m", "snakeclef", "run", extra=[*SETTINGS, "hardware.processes=2"]))
    assert "on 2 x CPU" in output
    assert_same_as_one_process(project)


def test_eight_processes_under_the_users_torchrun(project):
    launcher = *TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=8"
    output = finish(project.start(*launcher, "-m", "snakeclef", "run", extra=SETTINGS))
    assert output.count("on 8 x CPU") == 1
    assert_same_as_one_process(project)


def test_two_nodes_on_loopback(project):
    for script in ("03_train.py", "04_predict.py"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
        nodes = [
            project.start(
                *TORCHRUN, "--nnodes=2", f"--node-rank={rank}", *address, ROOT / "pipeline" / script, extra=SETTINGS
            )
            for rank in (0, 1)
        ]
        for node in nodes:
            finish(node)
    project.run("submit", *SETTINGS)
    assert_same_as_one_process(project)


def test_bad_input_in_the_ranks_gets_one_message(project):
    extra = ["--set", "hardware.processes=2", "members.tiny.backbone=resnet81"]
    output = finish(project.start("-m", "snakeclef", "train", extra=extra), expect=2)
    assert output.count("timm has no backbone") == 1
    assert "Traceback" not in output


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_gradients_are_exchanged_once_a_step(tmp_path, micro_batches):
    import torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    from snakeclef.vision.data.batching import Batching, Position, steps
    from snakeclef.vision.distributed import World
    from snakeclef.vision.machine import Machine
    from snakeclef.vision.training.trainer import Trainer

    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        as_if_two = Machine(World(CPU, size=2), machine().settings, machine().stop)
        trainer = Trainer(create_network(tiny_config(), 4, CPU), tiny_config(), torch.zeros(4), as_if_two)
        exchanges = []

        def count(_, bucket):
            exchanges.append(bucket.index())
            return allreduce_hook(None, bucket)

        trainer.objective.register_comm_hook(None, count)
        batch = torch.zeros(2, 32, 32, 3, dtype=torch.uint8), torch.arange(2), torch.ones(2)
        trainer.step(
            next(steps(8, 1, 0, Batching(1, 2 * micro_batches, micro_batches), 0, Position())), lambda: batch, 1e-3
        )
        assert exchanges.count(0) == 1
    finally:
        dist.destroy_process_group()


def test_the_classifier_is_retrained_on_the_batch_statistics_that_are_stored(project):
    settings = member_settings(backbone="test_resnet")
    finish(project.start("-m", "snakeclef", "train", extra=[*settings, "hardware.processes=2"]))
    together = project.weights()["backbone.fc.weight"]
    shutil.rmtree(project.model().parent)
    project.run("clean")
    assert "Trained" not in project.run("train", *settings)
    assert (project.weights()["backbone.fc.weight"] - together).norm() < 2e-3 * together.norm()
