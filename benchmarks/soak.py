"""Random faults on three real sites: scripts/loopback-only unshare -rm python -m benchmarks.soak FOLDER."""

import argparse
import json
import random
from functools import partial
from pathlib import Path

from tests.support.soak import KINDS, Soak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="A new folder, which keeps the logs.")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--clear", action="store_true", help="Send the updates without the secure sum.")
    arguments = parser.parse_args()
    kinds = (arguments.kinds * arguments.faults)[: arguments.faults]
    random.Random(arguments.seed).shuffle(kinds)
    soak = Soak(arguments.folder.resolve(), arguments.seed, masked=not arguments.clear)
    print(json.dumps(soak.run(kinds, partial(print, flush=True))))


if __name__ == "__main__":
    main()
