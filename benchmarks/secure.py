"""What secure aggregation costs, and what it gives with a codec and noise. Run it through scripts/loopback-only."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import umbel
from benchmarks import simulators
from benchmarks.trials import FASHION_MNIST, Metrics, accuracies, mean_and_spread, print_table, trials

SEEDS = (1, 2, 3)
CLIPS = (0.0625, 0.125, 0.25, 0.5, 1.0)
SECURE = {"secure_aggregation.enabled": True}
SHARED = SECURE | {"privacy.noise": "distributed", "secure_aggregation.threshold": 7}


def speed(source: str) -> None:
    """Time the `fashion-mnist` recipe's rounds, in the clear and masked in turn."""
    rows = []
    for sites, rounds in ((10, 10), (100, 5)):
        changes = {"task.path": source, "clients.count": sites, "rounds": rounds}
        turns = [[_short_run(recipe, changes) for recipe in ("fashion-mnist", "secure")] for _ in range(3)]
        seconds = [[statistics.median(line["seconds"] for line in run[1:]) for run in turn] for turn in turns]
        ratios = sorted(masked / clear for clear, masked in seconds)
        clear, masked = (run[-1] for run in turns[0])
        rows.append(
            [
                sites,
                *(f"{statistics.median(each):.2f}" for each in zip(*seconds, strict=True)),
                f"{ratios[1]:.2f} ({ratios[0]:.2f} to {ratios[2]:.2f})",
                *(f"+{(masked[name] - clear[name]) // sites:,}" for name in ("bytes_up", "bytes_down")),
            ]
        )
    print_table(["Sites", "Clear (s)", "Secure (s)", "Ratio", "Bytes up, a site", "Bytes down, a site"], rows)


def flower(source: str) -> None:
    """Time one step at each of 10 sites, on a million weights."""
    work = {"model": "million", "own": True, "clients": 10, "cohort": 10, "batch": 64, "rounds": 6, "source": source}
    rivals: dict[str, simulators.Simulator] = {
        "Umbel": lambda *both: simulators.umbel(*both, "train.steps=1", "secure_aggregation.enabled=true"),
        "Umbel, in the clear": lambda *both: simulators.umbel(*both, "train.steps=1"),
        "Flower's SecAgg+": partial(simulators.flower, module="flower_secagg"),
    }
    with simulators.prepared(source) as root:
        cells = simulators.compare(rivals, work, root, 3)
    print_table(list(cells), [list(cells.values())])


def bandwidth(source: str) -> None:
    recipes = ("fashion-mnist", "secure", "secure-low-bandwidth")
    runs = {recipe: trials(f"secure {recipe}", recipe, {"task.path": source}, SEEDS) for recipe in recipes}
    dense = _total(runs["fashion-mnist"], "bytes_up")
    rows = [
        [name, f"{dense / _total(own, 'bytes_up'):.2f}", mean_and_spread(accuracies(own)), _total(own, "wrapped")]
        for name, own in runs.items()
    ]
    print_table(["Recipe", "Times less uplink", "Test accuracy", "Rounds with a wrap"], rows)


def privacy(source: str) -> None:
    """Run `dp-provider` at 10 sites and epsilon 1. Each setting's clip is picked with seed 0, on validation data."""
    base = {"task.path": source, "clients.count": 10, "privacy.providers_per_round": 12, "privacy.epsilon": 1.0}
    # Ten independent shares of this size add up to the noise that a trusted server would add to their sum.
    share = umbel.privacy(epsilon=1.0, sample_rate=0.1, rounds=100, delta=1e-5)["noise_multiplier"] / 10**0.5
    settings = {
        "independent": base,
        "distributed, 3 colluders": base | SHARED | {"secure_aggregation.colluders": 3},
        "distributed, no colluders": base | SHARED | {"secure_aggregation.colluders": 0},
        "central": {key: base[key] for key in base if key != "privacy.epsilon"} | {"privacy.noise_multiplier": share},
    }
    rows = []
    for name, changes in settings.items():
        tried = {
            clip: trials(
                f"{name} {clip}", "dp-provider", changes | {"privacy.clip": clip, "evaluate.validation": 0.1}, [0]
            )
            for clip in CLIPS
        }
        scores = {clip: runs[0][-1]["val_accuracy"] for clip, runs in tried.items()}
        clip = max(scores, key=scores.__getitem__)
        print(name, scores, flush=True)
        runs = trials(name, "dp-provider", changes | {"privacy.clip": clip}, SEEDS)
        rows.append([name, clip, mean_and_spread(accuracies(runs))])
    print_table(["Noise", "Clip", "Test accuracy"], rows)


def _short_run(recipe: str, changes: dict[str, object]) -> Metrics:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        return umbel.simulate(recipe, overrides=changes, out=Path(folder, "run")).metrics


def _total(runs: list[Metrics], name: str) -> int:
    return sum(line.get(name, 0) for run in runs for line in run)


def main() -> None:
    kinds = {kind.__name__: kind for kind in (speed, flower, bandwidth, privacy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--fashion-mnist", default=FASHION_MNIST)
    arguments = parser.parse_args()
    kinds[arguments.kind](arguments.fashion_mnist)


if __name__ == "__main__":
    main()
