"""Runs a workload file in pfl-research, or, for DeComFL, which pfl lacks, in plain PyTorch.

Prints one JSON line with each round's seconds and mean training loss, and the examples in a round. Start it with python
for one process, or with torchrun for several.
"""

import argparse
import functools
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import workloads
from torch import Tensor
from workloads import Config, Workload

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Rounds:
    """Collects the time and the mean loss of each round."""

    def __init__(self) -> None:
        """Start the clock."""
        self.seconds: list[float] = []
        self.losses: list[float] = []
        self.step_losses: list[Tensor] = []
        self.began = time.perf_counter()

    def finish_one(self) -> None:
        """End a round."""
        self.losses.append(torch.stack(self.step_losses).mean().item() if self.step_losses else float("nan"))
        self.step_losses.clear()
        now = time.perf_counter()
        self.seconds.append(now - self.began)
        self.began = now


class Clients:
    """A random partition. Batches for whole epochs are collated once and kept on the device, as pfl's benchmarks do."""

    def __init__(self, config: Config, workload: Workload) -> None:
        """Deal the examples."""
        self.settings, self.workload = config["client"], workload
        self.random = np.random.default_rng(config["seed"])
        partition, order = config["partition"], self.random.permutation(len(workload.examples))
        self.rows = np.array_split(order, partition["clients"])
        if partition["kind"] == "quantity":
            shares = self.random.dirichlet([partition["alpha"]] * len(self.rows))
            sizes = 1 + self.random.multinomial(len(order) - len(shares), shares)
            self.rows = np.split(order, sizes.cumsum()[:-1])
        self.epochs = {} if "steps" in self.settings else {c: self.collate(rows) for c, rows in enumerate(self.rows)}

    def collate(self, rows: np.ndarray) -> list[list[Tensor]]:
        """Make batches of these rows."""
        size, examples = self.settings["batch_size"], [self.workload.examples[row] for row in rows]
        batches = (self.workload.collate(examples[start : start + size]) for start in range(0, len(rows), size))
        return [[tensor.to(DEVICE) for tensor in batch] for batch in batches]

    def batches(self, client: int) -> list[list[Tensor]]:
        """Give a round's batches."""
        if self.epochs:
            return self.epochs[client]
        count = self.settings["steps"] * self.settings["batch_size"]
        return self.collate(self.random.choice(self.rows[client], count, replace=False))


def run_pfl(config: Config, workload: Workload, *, use_compile: bool) -> Rounds:
    """Run FedAvg."""
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset
    from pfl.data.dataset import Dataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics, Weighted
    from pfl.model.pytorch import PyTorchModel

    clients, settings, rounds = Clients(config, workload), config["client"], Rounds()
    step_loss = torch.compile(workload.loss) if use_compile else workload.loss

    class Batches(Dataset):
        def iter(self, batch_size: int | None) -> Iterator[list[Tensor]]:  # noqa: ARG002
            yield from clients.batches(self.user_id)

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = workload.model.train()

        def loss(self, *batch: Tensor) -> Tensor:
            loss = step_loss(*batch)
            rounds.step_losses.append(loss.detach())
            return loss

        def metrics(self, *_batch: Tensor) -> dict[str, Any]:
            return {"unused": Weighted(0, 1)}  # Only training is timed.

    class Clock(TrainingProcessCallback):
        def on_train_begin(self, **_: object) -> Metrics:
            rounds.began = time.perf_counter()
            return Metrics()

        def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
            rounds.finish_one()
            return False, Metrics()

    model = Model()
    optimizers = {"sgd": torch.optim.SGD, "adamw": functools.partial(torch.optim.AdamW, weight_decay=0.0)}
    local_optimizer = functools.partial(optimizers[settings["optimizer"]], fused=True)
    np.random.seed(config["seed"])  # noqa: NPY002 (pfl draws from this one)
    sizes, is_even = dict(enumerate(map(len, clients.rows))), config["partition"]["kind"] == "iid"
    # Uneven clients all take part, each once, and pfl balances its processes by their sizes.
    sampler = get_user_sampler("random" if is_even else "minimize_reuse", list(sizes))
    users = FederatedDataset(
        lambda client: Batches((clients.rows[client],), user_id=client), sampler, None if is_even else sizes
    )
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(config["rounds"], 10**9, config["clients_per_round"], None),
        backend=SimulatedBackend(training_data=users, val_data=None),
        model=PyTorchModel(model, local_optimizer, torch.optim.SGD(model.parameters(), 1.0)),
        model_train_params=NNTrainHyperParams(
            local_num_epochs=settings.get("epochs", 1),
            local_learning_rate=float(settings["lr"]),
            local_batch_size=settings["batch_size"],
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=settings["batch_size"]),
        callbacks=[Clock()],
        send_metrics_to_platform=False,
    )
    return rounds


@torch.no_grad()
def run_decomfl(config: Config, workload: Workload) -> Rounds:
    """Take one step a round, with one model, shared directions, and no replay or unused logits."""
    algorithm, settings, clients = config["algorithm"], config["client"], Clients(config, workload)
    count, mu = algorithm["perturbations"], float(algorithm["mu"])
    weights = list(workload.model.to(DEVICE).eval().parameters())
    optimizer = torch.optim.SGD(weights, float(settings["lr"]), settings.get("momentum", 0.0))
    generator, rounds = torch.Generator(DEVICE), Rounds()

    def direction(seed: int) -> list[Tensor]:
        generator.manual_seed(seed)
        return [torch.randn(weight.shape, generator=generator, device=DEVICE) for weight in weights]

    def mean_loss(batches: list[list[Tensor]]) -> Tensor:
        return torch.stack([workload.loss(*batch) for batch in batches]).mean()

    for index in range(config["rounds"]):
        seeds, slopes = range(index * count, (index + 1) * count), torch.zeros(count, device=DEVICE)
        cohort = clients.random.choice(len(clients.rows), config["clients_per_round"], replace=False)
        batches = [clients.batches(client)[0] for client in cohort]
        here = None if algorithm["estimator"] == "central" else mean_loss(batches)
        for slot, noise in enumerate(map(direction, seeds)):
            torch._foreach_add_(weights, noise, alpha=mu)
            ahead = mean_loss(batches)
            if here is None:
                torch._foreach_add_(weights, noise, alpha=-2 * mu)
                slopes[slot] = (ahead - mean_loss(batches)) / (2 * mu)
            else:
                slopes[slot] = (ahead - here) / mu
            torch._foreach_add_(weights, noise, alpha=mu if here is None else -mu)
            rounds.step_losses.append(ahead)
        gradients = [torch.zeros_like(weight) for weight in weights]
        for seed, slope in zip(seeds, slopes.tolist(), strict=True):
            torch._foreach_add_(gradients, direction(seed), alpha=slope / count)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        optimizer.step()
        rounds.finish_one()
    return rounds


def main() -> None:
    """Run the workload that the arguments name."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    config = workloads.read_config(arguments.workload) | {"seed": arguments.seed}
    torch.manual_seed(arguments.seed)
    workload = workloads.build(config)
    zeroth_order = config.get("algorithm", {}).get("kind") == "decomfl"
    rounds = run_decomfl(config, workload) if zeroth_order else run_pfl(config, workload, use_compile=arguments.compile)
    if os.environ.get("RANK", "0") == "0":
        client, shard = config["client"], len(workload.examples) / config["partition"]["clients"]
        each = client["steps"] * client["batch_size"] if "steps" in client else client["epochs"] * shard
        examples = each * config["clients_per_round"]
        print(json.dumps({"seconds": rounds.seconds, "train_loss": rounds.losses, "examples": examples}))
    if torch.distributed.is_initialized():
        # A process that ends in the usual way sometimes aborts, after its work is done.
        torch.distributed.barrier()
        sys.stdout.flush()
        for child in multiprocessing.active_children():
            child.terminate()
        os._exit(0)


if __name__ == "__main__":
    main()
