"""Times fedmpi's robust rules beside Flower's, on 100 updates of 1.6 million values. Each figure is the best of three.

It needs `pip install flwr`, and runs `cargo bench` for fedmpi's side.
"""

import functools
import subprocess
import timeit

import numpy as np
from flwr.server.strategy import aggregate

ATTACKERS = 20


def main() -> None:
    """Print a table."""
    command = ["cargo", "bench", "--quiet", "--bench", "aggregators"]
    ours = dict(map(str.split, subprocess.check_output(command, text=True).splitlines()))
    updates = [([update], 1) for update in np.random.default_rng(0).standard_normal((100, 1_600_000), np.float32)]
    theirs = {
        "median": functools.partial(aggregate.aggregate_median, updates),
        "trimmed_mean": functools.partial(aggregate.aggregate_trimmed_avg, updates, ATTACKERS / 100),
        "krum": functools.partial(aggregate.aggregate_krum, updates, ATTACKERS, 0),
        "multi_krum": functools.partial(aggregate.aggregate_krum, updates, ATTACKERS, 100 - ATTACKERS),
    }
    print("| Rule | fedmpi, s | Flower, s | Ratio |\n|---|---|---|---|")
    for rule, seconds in ours.items():
        peer = min(timeit.repeat(theirs[rule], number=1, repeat=3)) if rule in theirs else None
        print(f"| `{rule}` | {seconds} | " + (f"{peer:.2f} | {peer / float(seconds):.0f} |" if peer else "| |"))


if __name__ == "__main__":
    main()
