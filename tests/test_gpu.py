import pytest
import torch

from helpers import PAPER_AUGMENTATION, machine, member_settings, tiny_config
from snakeclef.vision.data.batching import Batching, Position, steps
from snakeclef.vision.models.building import create_network
from snakeclef.vision.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("head", ["linear", "pim"])
def test_a_step_does_not_wait_for_the_gpu(precision, head):
    gpu, model = torch.device("cuda", 0), tiny_config(head=head, drop_path=0.2, clip_gradient=1, **PAPER_AUGMENTATION)
    trainer = Trainer(create_network(model, 4, gpu), model, torch.zeros(4), machine(gpu, precision=precision))
    batch = [
        part.pin_memory() for part in (torch.zeros(4, 32, 32, 3, dtype=torch.uint8), torch.arange(4), torch.ones(4))
    ]
    first, second = steps(16, 1, 0, Batching(1, 8, 2), 0, Position())
    trainer.step(first, lambda: batch, 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.step(second, lambda: batch, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("processes", [1, 2])
def test_a_compiled_run_on_the_gpus(project, processes):
    if processes > torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    hardware = "hardware.precision=auto", "hardware.compile=true", f"hardware.processes={processes}"
    project.run("run", *member_settings(**PAPER_AUGMENTATION), *hardware)
    assert torch.cuda.get_device_name() in project.report()["models"][0]["hardware"]
