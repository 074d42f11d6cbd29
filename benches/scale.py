#!/usr/bin/env python3
"""Measures how a round's cost depends on the population, the cohort, the ranks and the clients' sizes.

It needs Linux, `mpirun`, and Debian's dataset-fashion-mnist. It prints Markdown tables.
"""

import argparse
import json
import os
import random
import struct
import subprocess
import tempfile
import time
from array import array
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

MLP = Path(__file__).parent / "peer/workloads/mlp.yaml"
LOCAL_ONLY = {
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


@dataclass
class Usage:
    """Of rank 0, between the end of the first round and that of the last but one."""

    folder: Path
    first_round_ends: float
    round_seconds: float
    cpu_seconds: float
    megabytes: float
    growth: float


def rank_zero(launcher: int) -> Path:
    """Find its folder under /proc."""
    lists = Path(f"/proc/{launcher}/task").glob("*/children")
    own = (Path("/proc", child) for children in lists for child in children.read_text().split())
    return next(
        (path for path in own if b"OMPI_COMM_WORLD_RANK=0\0" in (path / "environ").read_bytes()),
        Path(f"/proc/{launcher}"),
    )


def reading(process: Path) -> tuple[float, float]:
    """Give the CPU seconds of all its threads, and the megabytes that it does not share."""
    seconds = sum(int((task / "schedstat").read_text().split()[0]) for task in (process / "task").iterdir()) / 1e9
    status = dict(line.split(":") for line in (process / "status").read_text().splitlines())
    return seconds, int(status["RssAnon"].split()[0]) / 1e3


def run(binary: Path, folder: Path, ranks: int, rounds: int, sets: dict[str, Any]) -> Usage:
    """Run the `mlp` workload with these settings."""
    launcher = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
    options = [f"--set={key}={value}" for key, value in (sets | {"rounds": rounds, "evaluate_every": 0}).items()]
    command = [*launcher, str(binary), "run", str(MLP), "--output", str(folder), *options]
    metrics, began, readings = folder / "metrics.jsonl", time.perf_counter(), []
    job = subprocess.Popen(command, env=os.environ | LOCAL_ONLY, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    for wanted in (1, rounds - 2):
        while (done := metrics.read_bytes().count(b"\n") if metrics.exists() else 0) < wanted:
            if job.poll() is not None:
                raise subprocess.CalledProcessError(job.returncode, command)
            time.sleep(0.02)
        readings.append((done, time.perf_counter() - began, *reading(rank_zero(job.pid))))
    job.wait()
    (first, start, cpu_before, memory_before), (last, _, cpu, memory) = readings
    seconds = median(json.loads(line)["seconds"] for line in metrics.read_text().splitlines()[1:])
    return Usage(folder, start, seconds, (cpu - cpu_before) / (last - first), memory, memory - memory_before)


def write_images(folder: Path, count: int) -> Path:
    """Write noise of 8 by 8 in MNIST's format."""
    draw, images = random.Random(0), folder / f"{count}-images-idx3-ubyte"
    images.write_bytes(struct.pack(">4I", 0x803, count, 8, 8) + draw.randbytes(64 * count))
    labels = bytes(byte % 10 for byte in draw.randbytes(count))
    (folder / f"{count}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + labels)
    return images


def populations(binary: Path, scratch: Path) -> None:
    """Each client has two images."""
    print("| Clients | Cohort | Selection | First round ends, s | A round, s | Memory, MB | Of that, after round 1 |")
    cases = [(10**4, 1000, "uniform"), *((10**6, 1000, kind) for kind in ("uniform", "by_size", "poisson"))]
    for clients, cohort, selection in [*cases, (10**6, 10**4, "uniform")]:
        sets = {"data": {"train": str(write_images(scratch, 2 * clients))}, "partition.clients": clients}
        sets |= {"clients_per_round": cohort, "selection": selection}
        own = run(binary, scratch / f"{clients}-{cohort}-{selection}", 1, 10, sets)
        times = f"{own.first_round_ends:.1f} | {own.round_seconds:.3f}"
        print(f"| {clients:,} | {cohort:,} | {selection} | {times} | {own.megabytes:.0f} | {own.growth:.0f} |")


def weights(folder: Path) -> "array[float]":
    """Read all values of a run's model."""
    data = (folder / "model/model.safetensors").read_bytes()
    return array("f", data[8 + int.from_bytes(data[:8], "little") :])


def ranks(binary: Path, scratch: Path) -> None:
    """All 100 clients take five steps a round."""
    print("\n| Ranks | A round, s | Rank 0's CPU a round, ms | Its memory, MB | Furthest weight from one rank's |")
    sets = {"clients_per_round": "all", "client": {"lr": 0.05, "batch_size": 10, "steps": 5}}
    alone = weights(run(binary, scratch / "ranks-1", 1, 20, sets).folder)
    for count in (2, 8, 24, 48):
        own = run(binary, scratch / f"ranks-{count}", count, 20, sets)
        gap = max(abs(ours - theirs) for ours, theirs in zip(weights(own.folder), alone, strict=True))
        print(f"| {count} | {own.round_seconds:.3f} | {1e3 * own.cpu_seconds:.1f} | {own.megabytes:.0f} | {gap:.0e} |")


def uneven(binary: Path, scratch: Path) -> None:
    """Two workers share cohorts of 20 clients, whose sizes differ more than a hundredfold."""
    sets = {"partition": {"kind": "quantity", "alpha": 1, "clients": 100}, "clients_per_round": 20}
    summary = json.loads((run(binary, scratch / "uneven", 3, 30, sets).folder / "summary.json").read_text())
    phases = (rank["seconds"] for rank in summary["jobs"][0][1:])
    shares = [waiting / (waiting + sum(working)) for *working, waiting, _loading in phases]
    sizes = f"{min(summary['sizes'])} to {max(summary['sizes'])}"
    waits = " and ".join(f"{own:.1%}" for own in shares)
    print(f"\nWith clients of {sizes} images, the workers wait {waits} of the time.")


def main() -> None:
    """Take the measurements that the arguments name."""
    parts = {"populations": populations, "ranks": ranks, "uneven": uneven}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--binary", type=Path, default=Path("target/release/fedmpi"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts:
            parts[name](arguments.binary.resolve(), Path(scratch))


if __name__ == "__main__":
    main()
