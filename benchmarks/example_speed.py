"""The time of a step of DP-SGD, beside each of Opacus's modes: python -m benchmarks.example_speed.

Umbel's is a whole round of one site, divided by its steps. Opacus's is a bare loop on tensors that are in memory
already, with its ordinary generator. Both take Poisson batches of 256 on one thread, and are timed in turns.
"""

import argparse
import statistics
import tempfile
import time
import warnings

import torch
from opacus.grad_sample.utils import wrap_model
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

import umbel
from benchmarks.trials import FASHION_MNIST, print_table
from umbel.tasks.image.task import ImageTask

BATCH = 256
EXAMPLES = 60_000
MODES = ("hooks", "functorch", "ew", "ghost")


def umbel_step(task: ImageTask, steps: int) -> float:
    overrides = {f"task.{key}": value for key, value in task.table().items()}
    overrides |= {"rounds": 3, "clients.count": 1, "train.steps": steps, "train.batch_size": BATCH, "train.lr": 0.1}
    overrides |= {"privacy.sample_rate": BATCH / EXAMPLES, "privacy.noise_multiplier": 1.0, "evaluate.central": False}
    times = []
    with tempfile.TemporaryDirectory() as folder:
        umbel.simulate(
            "dp-example", overrides=overrides, out=folder, on_round=lambda *_: times.append(time.process_time())
        )
    return (times[-1] - times[0]) / 2 / steps


def opacus_step(task: ImageTask, steps: int, mode: str) -> float:
    inputs, labels = task.batch(task.load("train").examples, torch.arange(EXAMPLES), training=True)
    model = wrap_model(task.build_model().to(memory_format=torch.contiguous_format), mode)
    kind = DPOptimizerFastGradientClipping if mode == "ghost" else DPOptimizer
    plain = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = kind(plain, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=BATCH)
    loss = torch.nn.CrossEntropyLoss()
    loss = DPLossFastGradientClipping(model, optimizer, loss) if mode == "ghost" else loss
    times = []
    for _ in range(3 + steps):
        chosen = (torch.rand(EXAMPLES) < BATCH / EXAMPLES).nonzero()[:, 0]
        optimizer.zero_grad()
        loss(model(inputs[chosen]), labels[chosen]).backward()
        optimizer.step()
        times.append(time.process_time())
    return (times[-1] - times[2]) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=FASHION_MNIST)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    rows = []
    for model, steps in (("mlp", 50), ("cnn", 10)):
        task = ImageTask(dataset="fashion-mnist", path=arguments.data, model=model)
        modes = {mode: opacus_step(task, 3, mode) for mode in MODES}
        fastest = min(modes, key=modes.__getitem__)
        turns = [(umbel_step(task, steps), opacus_step(task, steps, fastest)) for _ in range(arguments.repeats)]
        ratios = sorted(theirs / ours for ours, theirs in turns)
        times = [f"{1000 * statistics.median(each):.1f}" for each in zip(*turns, strict=True)]
        rows.append([model, *times, fastest, f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"])
    print_table(["Model", "Umbel, ms", "Opacus, ms", "Its fastest mode", "Times as fast"], rows)


if __name__ == "__main__":
    main()
