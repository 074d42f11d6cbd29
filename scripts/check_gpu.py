"""Checks fedmpi on this machine's GPU: each task must agree with the CPU, and each benchmark workload is timed.

It needs no network. Models have seeded random weights, and data is seeded noise, both of the workloads' shapes.
It needs the packages in scripts/requirements.txt, and exits with 1 if a check fails.
"""

import argparse
import csv
import gzip
import json
import os
import random
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import tokenizers
import torch
import transformers
import yaml
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "fixtures" / "models"
SAMPLE = str(ROOT / "experiments" / "sample" / "requests.jsonl")
WORDS = 20_000
TOLERANCE = 1e-4
Experiment = dict[str, Any]


def write_images(folder: Path, name: str, count: int, side: int) -> str:
    """Write grey noise with ten classes as IDX files, and name the images' one."""
    images = folder / f"{name}-images-idx3-ubyte.gz"
    images.write_bytes(
        gzip.compress(struct.pack(">4I", 0x803, count, side, side) + random.randbytes(count * side**2), 0)
    )
    labels = struct.pack(">2I", 0x801, count) + bytes(index % 10 for index in range(count))
    (folder / f"{name}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    return str(images)


def write_model(folder: Path, config: transformers.PretrainedConfig, build: Any) -> str:  # noqa: ANN401
    """Write a random model with a tokenizer for the words that `words` makes."""
    build(config).save_pretrained(folder)
    names = ["[PAD]", "[UNK]", "[END]", *(f"w{number}" for number in range(WORDS))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: at for at, name in enumerate(names)}, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=names[2]).save_pretrained(folder)
    return str(folder)


def words(typical: float, spread: float) -> list[str]:
    """Draw a log-normal number of words, with frequencies that fall off as in real text."""
    length = max(1, round(typical * random.lognormvariate(0, spread)))
    return [f"w{int(WORDS ** random.random()) - 1}" for _ in range(length)]


def workloads(folder: Path) -> dict[str, Experiment]:
    """Make the benchmark's workloads, with stand-ins for their data and weights."""
    with (folder / "classify.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((" ".join(words(14, 0.5)), at % 77) for at in range(10_000))])
    sentences = ("".join(f"{word} T{random.randrange(8)}\n" for word in words(17, 0.6)) for _ in range(14_041))
    (folder / "tag.conll").write_text("\n".join(sentences))
    rows = [{"prompt": " ".join(words(130, 0.7)), "response": " ".join(words(45, 0.8))} for _ in range(1000)]
    (folder / "sft.json").write_text(json.dumps(rows))
    distilbert = write_model(folder / "distilbert", transformers.DistilBertConfig(), transformers.DistilBertModel)
    smol = transformers.AutoConfig.for_model(
        "llama", vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30,
        num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True,
    )  # fmt: skip
    lora = {"kind": "lora", "rank": 8, "alpha": 16, "targets": ["q_proj", "v_proj"]}
    smol_lora = {"name": write_model(folder / "smol", smol, transformers.LlamaForCausalLM), "adapter": lora}

    def workload(task: str, data: Experiment, model: Experiment, cohort: list[int], **client: object) -> Experiment:
        shape = {"clients_per_round": cohort[0], "partition": {"kind": "iid", "clients": cohort[1]}, "rounds": 20}
        return {"task": task, "data": data, "model": model, "client": client, **shape}

    sgd = {"optimizer": "sgd", "batch_size": 10, "epochs": 1}
    adamw = {"optimizer": "adamw", "lr": 5e-5, "batch_size": 16, "steps": 4}
    texts = {"train": "classify.csv", "text": "text", "label": "label", "max_length": 128}
    replies = {"train": "sft.json", "prompt": "prompt", "response": "response", "max_length": 256}
    fashion, cifar = write_images(folder, "mlp", 60_000, 28), write_images(folder, "cnn", 10_000, 32)
    return {
        "mlp": workload("classification", {"train": fashion}, {"name": "mlp"}, [10, 100], **sgd, lr=0.05),
        "cnn": workload("classification", {"train": cifar}, {"name": "cnn"}, [50, 200], **sgd, lr=0.1),
        "classify": workload("classification", texts, {"name": distilbert}, [4, 156], **adamw),
        "tag": workload("tagging", {"train": "tag.conll", "max_length": 128}, {"name": distilbert}, [4, 219], **adamw),
        "sft": workload("lm", replies, smol_lora, [2, 20], **adamw | {"lr": 3e-4, "batch_size": 8, "steps": 2}),
    }


def small_experiments(folder: Path) -> dict[str, Experiment]:
    """Make a short run for each task, family of models and optimizer, with dropout on and uneven clients."""
    images = {"train": write_images(folder, "small", 200, 12)}
    pairs = {"train": SAMPLE, "text": ["text", "chosen"], "label": "intent"}
    replies = {"train": SAMPLE, "prompt": "text", "response": "chosen"}
    sgd = {"optimizer": "sgd", "lr": 0.02, "batch_size": 8, "momentum": 0.5, "clip_norm": 1}
    # A large epsilon keeps Adam from blowing rounding errors up into whole steps.
    adamw = {"optimizer": {"kind": "adamw", "epsilon": 1e-3}, "lr": 1e-3, "batch_size": 8, "accumulation": 2}

    def small(task: str, data: Experiment, model: str, client: Experiment, **more: object) -> Experiment:
        name = str(FIXTURES / model) if "-" in model else model
        partition = {"kind": "dirichlet" if task == "classification" else "iid", "clients": 7}
        shape = {"rounds": 2, "clients_per_round": 5, "partition": partition, "client": client}
        return {"task": task, "data": data | {"test": "20%"}, "model": {"name": name, **more}, **shape}

    return {
        "mlp": small("classification", images, "mlp", {"batch_size": 8, "lr": 0.01}),
        "cnn": small("classification", images, "cnn", sgd),
        "bert pairs": small("classification", pairs, "bert-example", sgd),
        "qwen2 classes": small("classification", pairs, "qwen2-example", adamw),
        "distilbert tags": small("tagging", {"train": SAMPLE, "max_length": 24}, "distilbert-token", adamw),
        "gpt2 text": small("lm", {"train": SAMPLE, "text": "chosen"}, "gpt2-next", sgd | {"weight_decay": 0.01}),
        "llama lora": small("lm", replies, "llama-next", adamw, adapter="lora"),
        "mistral replies": small("lm", replies, "mistral-next", sgd),
    }


def run(command: list[str], file: Path, device: str) -> tuple[list[dict[str, Any]], dict[str, torch.Tensor]]:
    """Run an experiment, and give its metrics and its model's weights."""
    with tempfile.TemporaryDirectory() as output:
        words = [*command, "run", str(file), "--device", device, "--output", output]
        result = subprocess.run(words, capture_output=True, text=True, check=False)
        if result.returncode:
            sys.exit(f"{' '.join(words)} failed:\n{result.stderr}")
        lines = (Path(output) / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines], load_file(next(Path(output).glob("model/*.safetensors")))


def main() -> None:
    """Print a line for each check and each timing."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", default=str(ROOT / "target" / "release" / "fedmpi"))
    parser.add_argument("--device", default="cuda", help="cpu tries this script on a machine with no GPU")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the workloads here, to time a peer on them")
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    os.environ.setdefault("OMPI_MCA_rmaps_base_oversubscribe", "1")
    alone, agreed = [arguments.binary], True
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        for name, experiment in small_experiments(folder).items():
            (file := folder / "small.yaml").write_text(yaml.safe_dump(experiment))
            cpu_rounds, cpu_weights = run(alone, file, "cpu")
            for layout, command in {"1 rank": alone, "3 ranks": ["mpirun", "-n", "3", *alone]}.items():
                rounds, weights = run(command, file, arguments.device)
                gap = max((weights[key] - cpu_weights[key]).abs().max().item() for key in cpu_weights)
                loss_gap = abs(rounds[-1]["test_loss"] - cpu_rounds[-1]["test_loss"])
                agreed &= (agrees := gap < TOLERANCE and loss_gap < TOLERANCE)
                verdict = "ok" if agrees else "FAILED"
                print(f"{name}, {layout}: weights within {gap:.0e}, test loss {loss_gap:.0e}: {verdict}", flush=True)
        for name, experiment in workloads(folder).items():
            (file := folder / f"{name}.yaml").write_text(yaml.safe_dump(experiment))
            rounds, _ = run(alone, file, arguments.device)
            print(f"{name}: {median(line['seconds'] for line in rounds[1:]):.4f} s a round", flush=True)
    sys.exit(0 if agreed else 1)


if __name__ == "__main__":
    main()
