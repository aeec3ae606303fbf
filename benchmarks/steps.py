"""Training steps at the real shapes, with untrained weights and random pixels: ours against stock timm's."""

import gc
import itertools
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import timm
import torch

import stock
from measure import Row
from snakeclef.config.loading import load_recipe, recipe_path
from snakeclef.config.member import MemberConfig
from snakeclef.config.recipe import HardwareConfig
from snakeclef.stopping import Stop
from snakeclef.vision.data.batching import Batching, Position, steps
from snakeclef.vision.distributed import join_world
from snakeclef.vision.machine import Machine
from snakeclef.vision.models.building import create_network
from snakeclef.vision.training.trainer import Trainer

CLASSES, PHOTOS = 1572, 270_251


class Cost(NamedTuple):
    """Seconds."""

    photo: float  # forward and backward
    update: float  # of the optimiser, once for a total batch

    def of_a_photo(self, config: MemberConfig) -> float:
        return self.photo + self.update / config.training.batch


class Subject(NamedTuple):
    step: Callable[[], object]
    optimiser: torch.optim.Optimizer


def this_machine(**settings) -> Machine:
    return Machine(join_world(), HardwareConfig(**settings), Stop())


def untrained(config: MemberConfig) -> MemberConfig:
    return config.replace(pretrained=False)


def ours(config: MemberConfig, batch: int, machine: Machine, compiled: bool = False) -> Callable[[int], Subject]:
    """For each epoch, a step as that epoch takes it."""
    network = create_network(config, CLASSES, machine.device, load=False)
    trainer, seeds = Trainer(network, config, torch.ones(CLASSES), machine, compiled), itertools.count()

    def subject(epoch: int) -> Subject:
        size = config.size_in(epoch)
        pixels = torch.randint(0, 255, (batch, size, size, 3), dtype=torch.uint8, device=machine.device)
        inputs = pixels, torch.arange(batch), torch.full((batch,), 1 / batch)
        first = next(steps(batch, epoch + 1, 0, Batching(1, batch, 1), 0, Position(epoch)))

        def step() -> None:  # The position seeds stochastic depth, so it must move.
            trainer.step(first._replace(start=Position(epoch, next(seeds))), lambda: inputs, 1e-6)

        return Subject(step, trainer.optimiser)

    return subject


def stock_subjects(config: MemberConfig, batch: int, machine: Machine, compiled: bool = False) -> dict[str, Subject]:
    """On a CPU, with each of timm's two kinds of attention."""
    trainer = stock.Trainer(untrained(config), [1] * CLASSES, 10**9, machine.device, machine.dtype, compiled)
    images, labels = (
        torch.randn(batch, 3, config.model.size, config.model.size, device=machine.device),
        torch.arange(batch),
    )

    def subject(fused: bool) -> Subject:
        return Subject(lambda: trainer.attending(fused).step(images.clone(), labels), trainer.optimiser)

    return {"fused attention": subject(True)} | (
        {"plain attention": subject(False)} if machine.device.type == "cpu" else {}
    )


def costs(subjects: dict[str, Subject], batch: int, rounds: int, machine: Machine) -> dict[str, Cost]:
    """In turns, after a round to warm up. The mean, since stochastic depth makes our steps differ."""

    def now() -> float:
        machine.synchronise()
        return time.perf_counter()

    whole, updating = Counter(), Counter()
    for turn in range(-1 if machine.device.type == "cpu" else -5, rounds):
        for name, subject in subjects.items():
            marks = []
            hooks = [
                register(lambda *_, marks=marks: marks.append(now()))
                for register in (subject.optimiser.register_step_pre_hook, subject.optimiser.register_step_post_hook)
            ]
            began = now()
            subject.step()
            if turn >= 0:
                whole[name] += now() - began
                updating[name] += marks[-1] - marks[0]
            for hook in hooks:
                hook.remove()
    return {name: Cost((whole[name] - updating[name]) / rounds / batch, updating[name] / rounds) for name in subjects}


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.compiler.reset()


def sizes(machine: Machine) -> tuple[int, int, bool]:
    """The batch, the rounds, and whether both sides are compiled."""
    return (4, 4, False) if machine.device.type == "cpu" else (16, 20, True)


def step_rows(name: str = "vit-l-384") -> list[Row]:
    machine, config = this_machine(), load_recipe(recipe_path("paper")).trained_members[name]
    batch, rounds, compiled = sizes(machine)
    subjects = stock_subjects(config, batch, machine, compiled) | {"ours": ours(config, batch, machine, compiled)(0)}
    seconds = {side: cost.of_a_photo(config) for side, cost in costs(subjects, batch, rounds, machine).items()}
    best = min(spent for side, spent in seconds.items() if side != "ours")
    details = {"photos/s": {side: 1 / spent for side, spent in seconds.items()}, "photos at once": batch}
    target = 1.2 if machine.device.type == "cpu" else 1.25
    return [Row(f"a step of paper's {name}", best / seconds["ours"], "x", target, details=details)]


def schedule_rows() -> list[Row]:
    """Each member's and each phase's measured step, times the photos that it sees."""
    machine, hours = this_machine(), {"paper": {}, "fast": {}}
    batch, rounds, compiled = (2, 2, False) if machine.device.type == "cpu" else sizes(machine)
    for name, config in load_recipe(recipe_path("paper")).trained_members.items():
        measured = costs(stock_subjects(config, batch, machine, compiled), batch, rounds, machine).values()
        hours["paper"][name] = (
            min(cost.of_a_photo(config) for cost in measured) * config.training.epochs * PHOTOS / 3600
        )
        release()
    for name, config in load_recipe(recipe_path("fast")).trained_members.items():
        phases, subject = (
            [config.size_in(epoch) for epoch in range(config.training.epochs)],
            ours(config, batch, machine, compiled),
        )
        for phase, epochs in Counter(phases).items():
            (cost,) = costs({name: subject(phases.index(phase))}, batch, rounds, machine).values()
            # The passes that fit the head first and last are forward only, and count as half an epoch each.
            epochs += 0.5 * (phase == phases[0] and "cache features" in config.training_steps)
            epochs += 0.5 * (phase == phases[-1] and "retrain classifier" in config.training_steps)
            hours["fast"][f"{name} at {phase} px"] = cost.of_a_photo(config) * epochs * PHOTOS / 3600
        del subject
        release()
    ratio = sum(hours["paper"].values()) / sum(hours["fast"].values())
    details = {f"hours of {recipe}": theirs for recipe, theirs in hours.items()} | {"timm": timm.__version__}
    return [Row("fast's whole schedule, against paper's in stock timm", ratio, "x", 3, details=details)]
