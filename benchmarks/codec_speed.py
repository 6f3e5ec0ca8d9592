"""Encoding plus decoding a ResNet-18 update, against torch.topk at 1% on it: python -m benchmarks.codec_speed."""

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


def timed(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def round_trip(codec: Codec, update: torch.Tensor, context: CodecContext) -> None:
    codec.decode(codec.encode(update, context), context)


def main() -> None:
    torch.manual_seed(0)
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


if __name__ == "__main__":
    main()
