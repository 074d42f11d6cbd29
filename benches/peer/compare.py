#!/usr/bin/env python3
"""Times fedmpi and its peer on the same workload files, one after the other, and prints the ratio.

Start it with a Python that has requirements.txt installed. It exits with 1 if the two sides' work differs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

import yaml

HERE = Path(__file__).resolve().parent
LOCAL_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
}
CORES = len(os.sched_getaffinity(0))


@dataclass
class Timing:
    """Of one run: the means of its rounds, and the whole process."""

    round_seconds: float
    process_seconds: float
    loss: float
    examples: float


def execute(command: list[object], watch: Callable[[], None] = lambda: None, **environment: str) -> tuple[str, float]:
    """Run the command, calling `watch` all the while, and give its output and its seconds."""
    words, began = list(map(str, command)), time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(words, env=os.environ | LOCAL_ONLY | environment, stdout=log, stderr=log)
        while process.poll() is None:
            time.sleep(0.005)
            watch()
        log.seek(0)
        if process.returncode:
            sys.exit(f"{log.read()[-2000:]}\nfailed: {' '.join(words)}")
        return log.read(), time.perf_counter() - began


def time_peer(workload: Path, seed: int, device: str, processes: int, flags: list[str]) -> Timing:
    """Leave the first round out."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", processes, "--master-addr", "127.0.0.1"]
    command = [sys.executable, *(launcher if processes > 1 else []), HERE / "peer.py", workload, "--seed", seed, *flags]
    visible = "0" if device == "cuda" else ""
    output, seconds = execute(command, OMP_NUM_THREADS=str(CORES // processes), CUDA_VISIBLE_DEVICES=visible)
    rounds = json.loads(next(line for line in output.splitlines() if line.startswith('{"seconds"')))
    return Timing(mean(rounds["seconds"][1:]), seconds, mean(rounds["train_loss"]), rounds["examples"])


def time_fedmpi(binary: Path, workload: Path, seed: int, device: str, workers: int) -> Timing:
    """Time the rounds from outside, by when their lines appear, so that no work falls between two clocks."""
    with tempfile.TemporaryDirectory() as scratch:
        metrics, ends = Path(scratch) / "run" / "metrics.jsonl", list[float]()

        def watch() -> None:
            lines = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
            ends.extend([time.perf_counter()] * (lines - len(ends)))

        launcher = ["mpirun", "-n", workers + 1] if workers > 1 else []
        options = ["--output", metrics.parent, "--device", device, "--set", "evaluate_every=0", "--set", f"seed={seed}"]
        _, seconds = execute([*launcher, binary, "run", workload, *options], watch)
        watch()
        rounds = [json.loads(line) for line in metrics.read_text().splitlines()]
    each = max((ends[-1] - ends[0]) / (len(ends) - 1), mean(line["seconds"] for line in rounds[1:]))
    return Timing(each, seconds, mean(line["train_loss"] for line in rounds), mean(line["examples"] for line in rounds))


def fastest(timings: Iterable[Timing]) -> Timing:
    """Choose by the round."""
    return min(timings, key=lambda timing: timing.round_seconds)


def faults(ours: Timing, peer: Timing) -> list[str]:
    """Say why a ratio would not count."""
    holds = {
        "other example count": abs(ours.examples - peer.examples) <= 0.03 * peer.examples,
        "other loss": abs(ours.loss - peer.loss) <= 0.2 * peer.loss,  # The two sides draw different batches.
        "slower as a whole process": ours.process_seconds < peer.process_seconds,
    }
    return [fault for fault, held in holds.items() if not held]


def located(name: str, data: Path, scratch: Path) -> Path:
    """Copy a workload into `scratch`, with its paths under the data folder."""
    source = Path(name) if name.endswith(".yaml") else HERE / "workloads" / f"{name}.yaml"
    experiment, copy = yaml.safe_load(source.read_text()), scratch / source.name
    for key in experiment["data"].keys() & {"train", "test"}:
        experiment["data"][key] = str(data.resolve() / experiment["data"][key])
    experiment["client"]["lr"] = float(experiment["client"]["lr"])  # PyYAML takes 5e-5 for text.
    if "mu" in experiment.get("algorithm", {}):
        experiment["algorithm"]["mu"] = float(experiment["algorithm"]["mu"])
    copy.write_text(yaml.safe_dump(experiment, sort_keys=False))
    return copy


def compare(workload: Path, arguments: argparse.Namespace) -> tuple[float, set[str]]:
    """Give the median ratio of the pairs of runs, and how their work differed."""
    binary, device = arguments.binary.resolve(), arguments.device
    layouts = [1] if device == "cuda" else sorted({1, CORES})
    peer_layouts = [1] if "decomfl" in workload.read_text() else layouts
    peer_flags = [[], ["--compile"]] if arguments.compile else [[]]
    ratios, found = [], set()
    for seed in range(arguments.repeats):
        ours = fastest(time_fedmpi(binary, workload, seed, device, count) for count in layouts)
        peer = fastest(time_peer(workload, seed, device, n, flags) for n in peer_layouts for flags in peer_flags)
        ratios.append(peer.round_seconds / ours.round_seconds)
        found.update(faults(ours, peer))
        print(
            f"{workload.stem}, fedmpi | peer: round {ours.round_seconds:.3f} | {peer.round_seconds:.3f} s, process "
            f"{ours.process_seconds:.1f} | {peer.process_seconds:.1f} s, loss {ours.loss:.3f} | {peer.loss:.3f}",
            flush=True,
        )
    return median(ratios), found


def main() -> None:
    """Compare each workload that the arguments name."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that the workloads' paths start from")
    parser.add_argument("workloads", nargs="+", help="names under workloads/, or paths")
    parser.add_argument("--binary", type=Path, default=Path("target/release/fedmpi"))
    parser.add_argument("--repeats", type=int, default=1, help="pairs of runs, a seed each; the median ratio counts")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--compile", action="store_true", help="also try the peer with torch.compile")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = {
            name: compare(located(name, arguments.data, Path(scratch)), arguments) for name in arguments.workloads
        }
    print("; ".join(", ".join([f"{name} {ratio:.2f}x", *sorted(found)]) for name, (ratio, found) in results.items()))
    sys.exit(any(found for _, found in results.values()))


if __name__ == "__main__":
    main()
