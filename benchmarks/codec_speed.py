"""The codecs' speed: python -m benchmarks.codec_speed.

The first table times encoding plus decoding a ResNet-18 update, against torch.topk at 1% on it. The second times a
simulation's `round_trips` for a client batch of an MLP's updates, against making and reading the real messages.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from benchmarks.trials import print_table
from umbel.common.codecs import CODECS, Codec, CodecContext
from umbel.common.codecs.linear import LinearCodec
from umbel.common.model.layout import Layout
from umbel.tasks.image import models

_SITES = 25


def timed(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def round_trip(codec: Codec, update: torch.Tensor, context: CodecContext) -> None:
    codec.decode(codec.encode(update, context), context)


def compare_with_topk() -> None:
    model = models.build("resnet18", (3, 32, 32), 10, hidden=())
    layout = Layout(model)
    context = CodecContext(layout=layout, model=model, reference=layout.read(model))
    torch.nn.functional.cross_entropy(model(torch.randn(32, 3, 32, 32)), torch.randint(10, (32,))).backward()
    update = torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])
    magnitudes = update.abs()  # taken beforehand, so that the yardstick is torch.topk alone
    cases = [(name, {}) for name, kind in CODECS.builtin.items() if not kind.synthetic and name != "subset"]
    cases += [
        ("topk", {"scope": "tensor"}),
        ("qsgd", {"bits": 3, "scale": "norm"}),
        ("lowrank", {"rank": 4, "bits": 2}),
    ]
    rows = []
    for name, options in cases:
        codec = CODECS.builtin[name](**options)
        own = replace(context, shared=codec.first_shared(context)) if isinstance(codec, LinearCodec) else context
        pairs = [(timed(magnitudes.topk, layout.size // 100), timed(round_trip, codec, update, own)) for _ in range(7)]
        yardstick, seconds = map(statistics.median, zip(*pairs, strict=True))
        label = " ".join([name, *(f"{key}={value}" for key, value in options.items())])
        rows.append([label, f"{1000 * seconds:.0f}", f"{1000 * yardstick:.0f}", f"{seconds / yardstick:.1f}"])
    print(f"{layout.size:,} parameters, {torch.get_num_threads()} threads\n")
    print_table(["Codec", "Encode + decode (ms)", "torch.topk (ms)", "Ratio"], rows)


def compare_with_real_messages() -> None:
    model = models.build("mlp", (1, 28, 28), 10, hidden=(200, 200))
    layout = Layout(model)
    updates = torch.randn(_SITES, layout.size)
    contexts = [CodecContext(layout=layout, model=model, reference=layout.read(model))] * _SITES
    rows = []
    for name, kind in CODECS.builtin.items():
        if kind.lossy and kind.round_trips is not Codec.round_trips and name != "subset":
            ways = (Codec.round_trips, kind.round_trips)
            pairs = [[timed(way, kind(), updates, contexts) for way in ways] for _ in range(7)]
            real, seconds = map(statistics.median, zip(*pairs, strict=True))
            rows.append([name, f"{1000 * seconds:.1f}", f"{1000 * real:.1f}", f"{seconds / real:.2f}"])
    print(f"\n{_SITES} sites, {layout.size:,} parameters\n")
    print_table(["Codec", "round_trips (ms)", "Real messages (ms)", "Ratio"], rows)


def main() -> None:
    torch.manual_seed(0)
    compare_with_topk()
    compare_with_real_messages()


if __name__ == "__main__":
    main()
