#!/usr/bin/env python3
"""Times a round of `cnn` under each algorithm and stage, beside pfl-research's plain FedAvg.

In PyTorch each of these adds work to a round of FedAvg, so that round is the least that its counterpart can take.
"""

import argparse
import tempfile
from pathlib import Path

import yaml
from compare import CORES, located, time_fedmpi, time_peer

METHODS: dict[str, dict[str, object]] = {
    **{name: {"algorithm": name} for name in ("fedavg", "fedprox", "fednova", "scaffold")},
    **{name: {"server": {"optimizer": name, "lr": 0.001}} for name in ("adam", "yogi", "adagrad")},
    **{name: {"compression": name} for name in ("top_k", "quantise")},
    "privacy": {"privacy": {"clip_norm": 0.1, "noise_multiplier": 1.0}},
    **{
        name: {"aggregator": {"kind": name, "attackers": 10}}
        for name in ("median", "trimmed_mean", "krum", "multi_krum", "geometric_median")
    },
    "median with mixing": {"aggregator": {"kind": "median", "attackers": 10, "mixing": True}},
    **{
        f"attack {name}": {"attack": {"kind": name, "clients": 10}, "aggregator": "median"}
        for name in ("gaussian", "sign", "label_flip", "alie", "inner_product", "trim", "krum")
    },
    "a checkpoint each round": {"checkpoint": {"every": 1}},
}


def main() -> None:
    """Print a table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("methods", nargs="*", default=list(METHODS))
    parser.add_argument("--binary", type=Path, default=Path("target/release/fedmpi"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        workload = located("cnn", arguments.data, Path(scratch))
        plain, peer = yaml.safe_load(workload.read_text()), time_peer(workload, 0, "cpu", CORES, []).round_seconds
        print(f"| pfl-research's FedAvg | {peer:.2f} |", flush=True)
        for name in arguments.methods:
            workload.write_text(yaml.safe_dump(plain | METHODS[name]))
            ours = time_fedmpi(arguments.binary.resolve(), workload, 0, "cpu", CORES).round_seconds
            print(f"| {name} | {ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
