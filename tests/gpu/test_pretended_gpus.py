"""The pretended GPUs refuse what CUDA would, and count what it would do. The other tests here rely on both."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import umbel
from tests.support.pretended_gpus import ON_GPU, pretended_gpus
from tests.support.runs import simulate
from tests.support.tasks import Blobs
from umbel.privacy.mechanism import clip_factor

FAULTS = {
    "numpy": (lambda inputs: inputs.numpy(), "to numpy"),
    "host-noise": (lambda inputs: inputs + torch.randn(inputs.shape), "cpu and cuda:0"),
    "host-generator": (lambda inputs: inputs.normal_(generator=torch.Generator()), "generator"),
    "host-table": (lambda inputs: torch.eye(2)[inputs.gt(0).long()], "indices should be"),
    "other-gpu": (lambda inputs: inputs * inputs.cuda(1), "cuda:0 and cuda:1"),
    "in-a-thread": (lambda inputs: ThreadPoolExecutor(1).submit(inputs.numpy).result(), "to numpy"),
}


class Faulty(Blobs):
    fault: str

    def loss(self, model, batch):
        FAULTS[self.fault][0](batch[0])
        return super().loss(model, batch)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_is_planted_in_a_task_stops_its_run(fault):
    changes = ON_GPU | {"task.name": Faulty, "task.fault": fault, "clients.count": 1}
    with pretended_gpus(2), pytest.raises(umbel.UmbelError, match=FAULTS[fault][1]):
        simulate(changes)


def test_each_kernel_wait_and_copy_is_counted_once():
    with pretended_gpus(counting=True) as gpus:
        values = torch.ones(10).cuda()
        values += torch.ones(10).to("cuda", non_blocking=True)
        values.view(2, 5).sum().item()
        values[:3].cpu()
        counts = vars(gpus.take())
        assert not any(vars(gpus.take()).values())
    totals = {kind: by_line.total() for kind, by_line in counts.items()}
    assert totals == {"kernels": 2, "waits": 3, "bytes_up": 80, "bytes_down": 12}


def test_a_cost_is_put_down_to_the_line_of_umbel_that_causes_it():
    with pretended_gpus(counting=True) as gpus:
        clip_factor(torch.ones(4, device="cuda"), 1.0)
    (line,) = gpus.take().waits
    assert line.startswith("umbel/privacy/mechanism.py:")
