"""Repeats runs of `mlp` on IDX images in pfl-research, and prints both test accuracies over the last ten rounds.

pfl gets each run's partition, cohorts, starting weights and settings, and shuffles its own batches. It knows FedAvg,
FedProx, SCAFFOLD and FedAdam. It needs the packages in scripts/requirements.txt.
"""

import argparse
import gzip
import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import yaml
from pfl import algorithm
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm.fedprox import FedProx, FedProxParams
from pfl.algorithm.scaffold import SCAFFOLD, SCAFFOLDParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.user_state import InMemoryUserStateStorage
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.bridge.pytorch.scaffold import PyTorchSCAFFOLDBridge
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from safetensors.torch import load_file
from torch import Tensor, nn

LAST_ROUNDS = 10
Settings = dict[str, Any]


class Network(nn.Sequential):
    """fedmpi's `mlp`, with the methods that pfl calls."""

    def __init__(self) -> None:
        """Lay out the layers."""
        hidden = [nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()]
        super().__init__(nn.Flatten(), *hidden, nn.Linear(200, 10))

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Give a batch's mean loss."""
        return nn.functional.cross_entropy(self(images), labels)

    def metrics(self, *_: Tensor) -> Settings:
        """Give nothing of use: the test set is scored apart."""
        return {"unused": Weighted(0, 1)}


class Shuffled(Dataset):
    """A client's images, in a new order for each pass."""

    def iter(self, batch_size: int) -> Iterator[list[Tensor]]:
        """Give the batches."""
        for rows in torch.randperm(len(self)).split(batch_size):
            yield [part[rows] for part in self.raw_data]


class Scores(TrainingProcessCallback):
    """The test accuracy after each round."""

    def __init__(self, network: Network, images: Tensor, labels: Tensor) -> None:
        """Start with none."""
        self.network, self.images, self.labels = network, images, labels
        self.scores: list[float] = []

    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
        """Add one."""
        self.scores.append((self.network(self.images).argmax(1) == self.labels).float().mean().item())
        return False, Metrics()


def read_images(path: str, scale: Settings) -> tuple[Tensor, Tensor]:
    """Read gzipped IDX files, and scale the pixels as the run did."""
    pixels, labels = (
        torch.frombuffer(bytearray(gzip.decompress(Path(file).read_bytes())), dtype=torch.uint8, offset=header)
        for file, header in [(path, 16), (path.replace("images-idx3", "labels-idx1"), 8)]
    )
    return (pixels.view(-1, 784) - scale["mean"][0]) / scale["deviation"][0], labels.long()


def starting_weights(binary: Path, run: Path) -> dict[str, Tensor]:
    """Give the weights of a run that does not move."""
    sets = [f"--set={setting}" for setting in ["rounds=1", "algorithm=fedavg", "client.lr=0"]]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([binary, "run", run / "config.yaml", "-o", folder, *sets], check=True, capture_output=True)
        return dict(load_file(Path(folder) / "model/model.safetensors"))


def method(config: Settings) -> tuple[algorithm.FederatedAlgorithm, algorithm.NNAlgorithmParams]:
    """Give pfl's form of the run's algorithm."""
    usual = (config["rounds"], 10**9, config["clients_per_round"], None)
    match config["algorithm"]:
        case "scaffold":
            options = {"use_gradient_as_control_variate": False, "user_state_storage": InMemoryUserStateStorage()}
            return SCAFFOLD(), SCAFFOLDParams(*usual, population=config["partition"]["clients"], **options)
        case {"kind": "fedprox", "mu": mu}:
            return FedProx(), FedProxParams(*usual, mu=mu)
        case "fedavg":
            return algorithm.FederatedAveraging(), algorithm.NNAlgorithmParams(*usual)
    raise SystemExit(config["algorithm"])


def repeat(binary: Path, run: Path, lines: list[Settings]) -> float:
    """Give pfl's mean accuracy over the last rounds."""
    config, network = yaml.safe_load((run / "config.yaml").read_text()), Network()
    torch.manual_seed(config["seed"])
    network.load_state_dict(starting_weights(binary, run))
    scale = json.loads((run / "model/config.json").read_text())["images"]
    (images, labels), test = (read_images(config["data"][split], scale) for split in ["train", "test"])
    rows = list(json.loads((run / "partition.json").read_text()).values())
    chosen = iter([client for line in lines for client in line["clients"]])
    users = FederatedDataset(
        lambda client: Shuffled((images[rows[client]], labels[rows[client]]), user_id=client), lambda: next(chosen, 0)
    )
    server, client, scores = config["server"], config["client"], Scores(network, *test)
    match server["optimizer"]:
        case {"kind": "adam", "beta2": beta2, "tau": tau}:
            optimizer = torch.optim.Adam(network.parameters(), server["lr"], (server["momentum"], beta2), tau)
        case _:
            optimizer = torch.optim.SGD(network.parameters(), server["lr"], server["momentum"])
    runner, parameters = method(config)
    weighting = [WeightByDatapoints()] if server["weighting"] == "examples" else []
    runner.run(
        algorithm_params=parameters,
        backend=SimulatedBackend(training_data=users, val_data=None, postprocessors=weighting),
        model=PyTorchModel(network, torch.optim.SGD, optimizer),
        model_train_params=NNTrainHyperParams(
            local_num_epochs=client["epochs"], local_learning_rate=client["lr"], local_batch_size=client["batch_size"]
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=1000),
        callbacks=[scores],
        send_metrics_to_platform=False,
    )
    return statistics.mean(scores.scores[-LAST_ROUNDS:])


def main() -> None:
    """Print a line for each run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--binary", type=Path, default=Path(__file__).parent.parent / "target/release/fedmpi")
    parser.add_argument("--mend-scaffold", action="store_true", help="give pfl's control variates the paper's sign")
    arguments = parser.parse_args()
    if arguments.mend_scaffold:
        # pfl estimates a variate from y - x, where the paper has x - y. Swapping the two undoes that.
        step = PyTorchSCAFFOLDBridge.do_control_variate_sgd

        def swapped(*usual: object, local_c: object, server_c: object) -> None:
            step(*usual, local_c=server_c, server_c=local_c)

        mock.patch.object(PyTorchSCAFFOLDBridge, "do_control_variate_sgd", staticmethod(swapped)).start()
    for run in arguments.runs:
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        ours = statistics.mean(line["test_accuracy"] for line in lines[-LAST_ROUNDS:])
        print(f"{run.name}: fedmpi {ours:.4f}, pfl-research {repeat(arguments.binary, run, lines):.4f}", flush=True)


if __name__ == "__main__":
    main()
