"""What a user of PyTorch would run for a command of fedmpi's. It prints the seconds of the work alone."""

import argparse
import os
import time
from pathlib import Path

import torch
import workloads
from workloads import Config

BATCH_SIZES = {"mlp": 1024, "cnn": 128, "resnet20": 128, "HuggingFaceTB/SmolLM2-135M": 4}


def check(config: Config, _: Path) -> float:
    """Read and tokenise the data, and find the model."""
    began = time.perf_counter()
    workloads.build(config)
    return time.perf_counter() - began


@torch.inference_mode()
def evaluate(config: Config, _: Path) -> float:
    """Score the test data, in batches of like length."""
    config["data"]["train"] = Path(config["data"]["test"])
    workload, size = workloads.build(config), BATCH_SIZES.get(config["model"]["name"], 32)
    workload.model.eval()
    began = time.perf_counter()
    examples = sorted(workload.examples, key=lambda own: len(own[0]) if isinstance(own, tuple) else 0)
    for start in range(0, len(examples), size):
        workload.loss(*workload.collate(examples[start : start + size]))
    return time.perf_counter() - began


def export(config: Config, output: Path) -> float:
    """Merge the adapter, and write the model to the disk."""
    model, _ = workloads.pretrained(config, "AutoModelForCausalLM")
    began = time.perf_counter()
    model.merge_and_unload().save_pretrained(output)
    os.sync()
    return time.perf_counter() - began


def save(config: Config, output: Path) -> float:
    """Write the weights to the disk."""
    model = workloads.build(config).model
    began = time.perf_counter()
    with output.open("wb") as file:
        torch.save(model.state_dict(), file)
        os.fsync(file.fileno())
    return time.perf_counter() - began


def main() -> None:
    """Do what the arguments name."""
    actions = {action.__name__: action for action in (check, evaluate, export, save)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("workload", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    print("seconds", actions[arguments.action](workloads.read_config(arguments.workload), arguments.output))


if __name__ == "__main__":
    main()
