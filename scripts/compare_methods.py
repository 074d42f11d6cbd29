"""Makes the tables of docs/comparison.md: every algorithm, and every attack against every aggregator, on Fashion-MNIST.

Runs go into a folder, and those that are finished there are not run again.
"""

import argparse
import json
import os
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent
SEEDS = range(3)
LAST_ROUNDS = 10
Settings = dict[str, list[str]]

ALGORITHMS: Settings = {
    "FedAvg": [],
    "FedProx": ["algorithm=fedprox"],
    "SCAFFOLD": ["algorithm=scaffold"],
    "FedNova": ["algorithm=fednova"],
    "FedAvgM": ["server.momentum=0.5"],
    "FedAdagrad": ["server.optimizer=adagrad"],
    "FedYogi": ["server.optimizer=yogi"],
    "FedAdam": ["server.optimizer=adam"],
    "local": ["algorithm=local"],
    # As many steps as a cohort takes between its clients.
    "central": ["algorithm=central", "client.steps=600"],
}
PARTITIONS: Settings = {"IID": ["partition=iid"], "Dirichlet 0.1": ["partition.alpha=0.1"]}
ATTACKS: Settings = {"none": []} | {
    kind: [f"attack={{kind: {kind}, clients: 2}}"]
    for kind in ["gaussian", "sign", "label_flip", "trim", "krum", "alie", "inner_product"]
}
RULES = ["mean", "median", "trimmed_mean", "krum", "multi_krum", "geometric_median"]


def accuracy(binary: Path, folder: Path, sets: list[str]) -> float | None:
    """Give a run's mean test accuracy over its last rounds, or nothing if it diverged."""
    command: list[str | Path] = [binary, "run", ROOT / "experiments/fashion_mnist.yaml", "--output", folder]
    options = [word for setting in ["evaluate_every=1", *sets] for word in ("--set", setting)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run([*command, *options], capture_output=True, text=True, check=False, env=environment)
    if "finite" in result.stderr:
        return None
    if result.returncode:
        raise SystemExit(result.stderr)
    lines = (folder / "metrics.jsonl").read_text().splitlines()[-LAST_ROUNDS:]
    return float(statistics.mean(json.loads(line)["test_accuracy"] for line in lines))


def cell(scores: list[float | None]) -> str:
    """Give the mean and the sample deviation in percent."""
    finished = [100 * score for score in scores if score is not None]
    if len(finished) < len(scores):
        return "diverged" if not finished else f"{len(scores) - len(finished)} diverged"
    return f"{statistics.mean(finished):.1f} ± {statistics.stdev(finished):.1f}"


def table(binary: Path, folder: Path, rows: Settings, columns: Settings, rounds: int) -> None:
    """Print one table, with a run on each core."""

    def score(point: tuple[str, str, int]) -> float | None:
        row, column, seed = point
        sets = [f"rounds={rounds}", f"seed={seed}", *rows[row], *columns[column]]
        return accuracy(binary, folder / f"{row}-{column}-{seed}".replace(" ", "_"), sets)

    print(f"| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for row in rows:
            scores = list(pool.map(score, [(row, column, seed) for column in columns for seed in SEEDS]))
            cells = [cell(scores[start : start + len(SEEDS)]) for start in range(0, len(scores), len(SEEDS))]
            print(f"| {row} | {' | '.join(cells)} |", flush=True)
    print()


def main() -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/fedmpi")
    parser.add_argument("--output", type=Path, default=Path("runs/comparison"))
    arguments = parser.parse_args()
    table(arguments.binary, arguments.output / "algorithms", ALGORITHMS, PARTITIONS, rounds=50)
    for mixing in ["false", "true"]:
        rules = {rule: [f"aggregator={{kind: {rule}, attackers: 2, mixing: {mixing}}}"] for rule in RULES}
        table(arguments.binary, arguments.output / f"mixing_{mixing}", ATTACKS, rules, rounds=25)


if __name__ == "__main__":
    main()
