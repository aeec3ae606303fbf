import copy
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import CPU, PAPER_AUGMENTATION, machine, member_settings, tiny_config
from snakeclef.config.recipe import HardwareConfig
from snakeclef.pipeline import Pipeline
from snakeclef.runtime.context import open_context
from snakeclef.vision.data.batching import Batching, Position, batchings, steps
from snakeclef.vision.data.datasets import augmented_photos
from snakeclef.vision.distributed import native_precision
from snakeclef.vision.models.building import create_network
from snakeclef.vision.training.feature_cache import FeatureCache
from snakeclef.vision.training.fine_tune import training_loop
from snakeclef.vision.training.losses import elal, elal_shift
from snakeclef.vision.training.trainer import Trainer


def first_job(project, command, **settings):
    project.run(command, *member_settings(**settings))
    overrides = member_settings(**settings)[1:]
    return Pipeline(
        open_context(project.data, str(project.folder / "tiny.toml"), project.folder / "out", overrides)
    ).jobs[0]


def test_elal_by_hand():
    # With β = 1/2, classes of 1, 2 and 3 photos have E = 1, 1.5 and 1.75, which sum to 4.25.
    shift = elal_shift(torch.tensor([1, 2, 3]), beta=0.5, tau=1)
    torch.testing.assert_close(shift.exp(), torch.tensor([1, 1.5, 1.75]) / 4.25)
    # Logits of log 2, 0, 0 then give odds of 2 : 1.5 : 1.75.
    loss = elal(torch.tensor([[math.log(2), 0, 0]]), torch.tensor([[0.75, 0.25, 0]]), shift)
    assert loss.item() == pytest.approx(-0.75 * math.log(2 / 5.25) - 0.25 * math.log(1.5 / 5.25))
    torch.testing.assert_close(elal_shift(torch.tensor([1, 2, 3]), 0.5, tau=2), 2 * shift)


def test_elal_is_near_logit_adjustment_and_finite_for_an_empty_class():
    sizes = torch.tensor([3, 43, 5518])
    assert 0.001 < (elal_shift(sizes, 1 - 1e-6, 1) - (sizes / sizes.sum()).log()).abs().max() < 0.003
    assert elal_shift(torch.tensor([0, 5]), 1 - 1e-6, 1).isfinite().all()


@pytest.mark.parametrize("loss", ["elal", "cross-entropy"])
def test_the_loop_learns_as_stock_timm_parts_do(project, loss):
    schedule = {"epochs": 3, "warmup": 1 / 3, "base_lr": 0.02, "layer_decay": 0.75}
    job = first_job(project, "folds", loss=loss, pool="mean", head_last=False, **schedule)
    job = replace(job, labelled=job.train[:64])
    start = create_network(job.config, len(job.classes), CPU)
    ours = copy.deepcopy(start)
    ours.load_state_dict(training_loop(job, Batching(1, 16, 4), machine()).weights)

    stock, items = copy.deepcopy(start.backbone), augmented_photos(job, start.mean_colour)
    optimiser = create_optimizer_v2(stock, "adamw", lr=0.02 * 16 / 256, weight_decay=0.05, layer_decay=0.75)
    schedule = CosineLRScheduler(optimiser, 8, lr_min=1e-6, warmup_t=4, warmup_prefix=True, t_in_epochs=False)
    sizes = torch.tensor(items.labels).bincount(minlength=6).clamp(min=1)
    shift = (sizes / sizes.sum()).log() * (loss == "elal")
    for update in range(12):
        epoch, part = divmod(update, 4)
        rows = np.random.default_rng((0, epoch)).permutation(64)[16 * part : 16 * part + 16]
        images = torch.tensor(np.stack([items.load(epoch, row) for row in rows])).permute(0, 3, 1, 2) / 127.5 - 1
        targets = torch.eye(6)[items.labels[rows]] * 0.9 + 0.1 / 6
        schedule.step_update(update + 0.5)
        SoftTargetCrossEntropy()(stock(images) + shift, targets).backward()
        optimiser.step()
        optimiser.zero_grad()

    def flat(backbone):
        return torch.cat([parameter.flatten() for parameter in backbone.parameters()])

    assert (flat(ours.backbone) - flat(stock)).norm() < 0.005 * (flat(stock) - flat(start.backbone)).norm()


def test_the_only_step_of_a_run_updates_the_model(project):
    project.run("train", *member_settings(batch=512, epochs=1), "hardware.card_batch=8")
    assert project.weights()["backbone.head.weight"].std() > 1e-3


def take_step(trainer, weight=1.0):
    batch = torch.randint(0, 255, (4, 32, 32, 3), dtype=torch.uint8), torch.arange(4), torch.full((4,), weight / 8)
    return trainer.step(next(steps(8, 1, 0, Batching(1, 8, 2), 0, Position())), lambda: batch, 1e-3)


@pytest.mark.parametrize("optimiser", ["adamw", "sgd"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_one_bad_step_changes_nothing_and_the_next_one_learns(precision, optimiser):
    model = tiny_config(backbone="test_resnet", clip_gradient=1, optimiser=optimiser)
    network = create_network(model, 4, CPU)
    trainer = Trainer(network, model, torch.zeros(4), machine(precision=precision))

    def state():
        return {name: value.clone() for name, value in network.state_dict().items() if value.is_floating_point()}

    before = state()
    hook = network.backbone.conv1.register_forward_hook(lambda _, __, output: output * math.nan)
    assert take_step(trainer).isnan()
    torch.testing.assert_close(state(), before, atol=0, rtol=0)
    hook.remove()
    assert take_step(trainer).isfinite()
    assert all(value.isfinite().all() for value in state().values())
    assert not torch.equal(state()["backbone.fc.weight"], before["backbone.fc.weight"])


def test_a_loss_that_stays_nan_stops_the_run(project):
    assert "lower base_lr" in project.run("train", *member_settings(base_lr=1e30, epochs=4), expect=1)


@pytest.mark.parametrize("head", ["linear", "pim"])
def test_a_step_never_reads_from_the_device(head):
    called = Counter()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called[function.overloadpacket.__name__] += 1
            return function(*args, **(kwargs or {}))

    model = tiny_config(head=head, drop_path=0.2, clip_gradient=1, **PAPER_AUGMENTATION)
    trainer = Trainer(create_network(model, 4, CPU), model, torch.zeros(4), machine())
    with Watch():
        take_step(trainer)
    assert called["_fused_adamw_"]
    assert not {"_local_scalar_dense", "item", "nonzero", "is_nonzero"} & set(called)


@pytest.mark.parametrize(
    ("capability", "precision"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((8, 6), "bf16"), ((9, 0), "bf16")]
)
def test_precision_follows_the_cards_real_ability(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    assert native_precision(torch.device("cuda")) == precision


@pytest.mark.parametrize("seed", range(30))
def test_each_photo_counts_once_an_epoch_on_any_hardware(seed):
    photos, total, ranks, micro_batch = np.random.default_rng(seed).integers([1, 2, 1, 2], [90, 40, 9, 9]).tolist()
    way = batchings(total, ranks, 1e12, 1, 1, HardwareConfig(card_batch=micro_batch))[0]
    assert 2 <= way.micro_batch <= micro_batch
    assert way.total == 2 * ranks or abs(way.total - total) <= ranks / 2
    seen = Counter()
    for same_step in zip(*(steps(photos, 2, 0, way, rank, Position()) for rank in range(ranks)), strict=True):
        micro_batches = [micro_batch for step in same_step for micro_batch in step.micro_batches]
        assert {len(micro_batch) for micro_batch in micro_batches} == {way.micro_batch}
        assert sum(weight for micro_batch in micro_batches for _, _, weight in micro_batch) == pytest.approx(ranks)
        seen.update((epoch, photo) for micro_batch in micro_batches for epoch, photo, weight in micro_batch if weight)
    assert seen == Counter((epoch, photo) for epoch in range(2) for photo in range(photos))


def test_vit_h_keeps_its_total_batch_from_one_small_card_to_eight_large_ones():
    def way(ranks, gigabytes):
        found = batchings(64, ranks, gigabytes * 2**30, 633_000_000, 1.2e9, HardwareConfig())[0]
        return found.total, found.micro_batch, found.accumulation, found.checkpointing

    assert way(1, 10.6) == (64, 4, 16, True)
    assert way(8, 23) == (64, 8, 1, False)
    assert way(1, 79) == (64, 32, 2, False)
    assert way(8, 79) == (64, 8, 1, False)
    assert way(6, 79)[0] == 66


def test_a_frozen_head_is_scikit_learns_logistic_regression_less_the_shift(project):
    torch.save(create_network(tiny_config(), 6, CPU).backbone.state_dict(), project.folder / "start.pth")
    job = first_job(project, "train", frozen=True, weights=str(project.folder / "start.pth"), head_penalty=0.5)
    rows = FeatureCache.of(job, "centre").rows(job.train)
    features = np.stack([rows[index] for index in range(len(job.train))])
    standard = (features - features.mean(0)) / features.std(0) / features.shape[1] ** 0.5
    theirs = LogisticRegression(C=1 / 0.5, tol=1e-8).fit(standard, job.labels(job.train)).predict_proba(standard)
    head = project.weights()
    ours = (
        torch.tensor(features) @ head["weight"].T
        + head["bias"]
        + elal_shift(torch.tensor(job.class_sizes), 1 - 1e-6, 1)
    ).softmax(1)
    np.testing.assert_allclose(ours, theirs, atol=5e-3)
