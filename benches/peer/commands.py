#!/usr/bin/env python3
"""Times fedmpi's commands, each as a whole process, beside their counterparts in PyTorch where they have one.

The columns are the seconds of fedmpi's process, of PyTorch's, and of the latter's work without its imports and loading.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import yaml
from compare import CORES, HERE, execute, located

SHORT = ["--set=rounds=1", "--set=clients_per_round=1", "--set=evaluate_every=0", "--set=client={steps: 1}"]


class Bench:
    """Each public method prints rows of the table."""

    def __init__(self, binary: Path, data: Path, scratch: Path) -> None:
        """Put the runs into `scratch`."""
        self.binary, self.data, self.scratch = binary, data, scratch

    def check(self) -> None:
        """Read images, short texts and long ones."""
        for name in ("mlp", "cnn", "classify", "news"):
            self._beside("check", name, self._time("check", self._workload(name)))

    def evaluate(self) -> None:
        """Score each task's test file."""
        for name in ("mlp", "cnn", "resnet20", "classify", "tag", "sft"):
            test = yaml.safe_load(self._workload(name).read_text())["data"]["test"]
            self._beside("evaluate", name, self._time("evaluate", self._trained(name), test))

    def export(self) -> None:
        """Merge an adapter."""
        self._beside("export", "sft", self._time("export", self._trained("sft")))

    def save(self) -> None:
        """Give what a checkpoint after each round adds to a round."""
        for name, rounds in (("mlp", 200), ("classify_1", 9)):
            command = ["run", self._workload(name), *SHORT, f"--set=rounds={rounds}", "--set=client.batch_size=1"]
            often = self._time(*command, "-o", self.scratch / f"{name}-often", "--set=checkpoint.every=1")
            once = self._time(*command, "-o", self.scratch / f"{name}-once")
            self._beside("save", name, (often - once) / (rounds - 1))

    def sweep(self) -> None:
        """Do 24 short runs as a sweep, report on them, and do one by itself."""
        plan, runs = self.scratch / "sweep.yaml", self.scratch / "sweep"
        grid = {"rounds": [5], "client.lr": [0.01, 0.02, 0.05, 0.1], "algorithm": ["fedavg", "fedprox"]}
        plan.write_text(json.dumps({"experiment": str(self._workload("mlp")), "grid": grid, "seeds": 3}))
        _, seconds = execute(["mpirun", "-n", CORES, self.binary, "sweep", plan, "-o", runs])
        print(f"| sweep | 24 runs of mlp | {seconds:.2f} | | |")
        print(f"| report | those runs | {self._time('report', runs):.2f} | | |")
        alone = self._time("run", self._workload("mlp"), "--set=rounds=5", "-o", self.scratch / "alone")
        print(f"| run | one of them | {alone:.2f} | | |")

    def _workload(self, name: str) -> Path:
        return located(name, self.data, self.scratch)

    def _trained(self, name: str) -> Path:
        self._time("run", self._workload(name), *SHORT, "--set=client.batch_size=1", "-o", self.scratch / name)
        return self.scratch / name

    def _time(self, *arguments: object) -> float:
        return execute([self.binary, *arguments])[1]

    def _beside(self, action: str, name: str, ours: float) -> None:
        command = [sys.executable, HERE / "counterparts.py", action, self._workload(name), self.scratch / action]
        output, whole = execute([*command])
        work = next(float(line.split()[1]) for line in output.splitlines() if line.startswith("seconds "))
        print(f"| {action} | {name} | {ours:.3f} | {whole:.2f} | {work:.3f} |", flush=True)


def main() -> None:
    """Take the measurements that the arguments name."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("commands", nargs="+", choices=["check", "evaluate", "export", "save", "sweep"])
    parser.add_argument("--binary", type=Path, default=Path("target/release/fedmpi"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.commands:
            getattr(Bench(arguments.binary.resolve(), arguments.data, Path(scratch)), name)()


if __name__ == "__main__":
    main()
