"""Runs each public data set that a folder holds for one round, as it was published, and checks its counts.

A set's settings name its columns and, where its files' names do not, its format. Absent sets are skipped.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent
ENCODER, DECODER = "google/bert_uncased_L-2_H-128_A-2", "distilbert/distilgpt2"


class Set(NamedTuple):
    """A data set, with the counts that its makers give: rows by split, classes, and clients of its own."""

    task: str
    data: dict[str, Any]
    rows: list[int]
    classes: int = 0
    clients: int = 0
    model: str = ""


def superglue(name: str, rows: list[int], classes: int = 2, text: list[str] | None = None) -> list[Set]:
    """Give a task's whole set, and FewGLUE's sample of it."""
    few = 154 if name == "MultiRC" else 32
    files = [(f"superglue/{name}", rows), (f"fewglue/{name}", [few])]
    return [Set("classification", {"train": path, "text": text}, counts, classes) for path, counts in files]


SETS = [
    Set("classification", {"train": "sst2"}, [67349, 872], 2),
    Set("classification", {"train": "sst2_vi_parquet"}, [67349, 872], 2),
    Set("classification", {"train": "ag_news/test.csv", "columns": ["label", "title", "text"]}, [7600], 4),
    Set("classification", {"train": "20news/20news-bydate.tar.gz"}, [11314, 7532], 20),
    Set("classification", {"train": "banking77"}, [10003, 3080], 77),
    *superglue("CB", [250, 56], 3),
    *superglue("COPA", [400, 100], text=["{premise} {question}", "{choice1} {choice2}"]),
    *superglue("RTE", [2490, 277]),
    *superglue("WSC", [554, 104]),
    *superglue("WiC", [5428, 638]),
    *superglue("MultiRC", [27243, 4848], text=["paragraph", "{question} {answer}"]),
    *superglue("BoolQ", [3270]),
    Set("classification", {"train": "leaf_synthetic"}, [1084], 10, 30, "mlp"),
    Set("classification", {"train": "mnist"}, [10000], 10, model="cnn"),
    Set("classification", {"train": "mnist_5k/mnist_5k.csv.gz", "label": 785}, [5000], 10, model="cnn"),
    Set("classification", {"train": "cifar10"}, [10000, 2000], 10, model="cnn"),
    Set("tagging", {"train": "wnut17"}, [3394, 1009, 1287], 13),
    Set("tagging", {"train": "conll2003"}, [14041, 3250, 3453], 8),
    Set("tagging", {"train": "ud_ewt/*-dev.conllu", "test": "ud_ewt/*-test.conllu"}, [2001, 2077], 17),
    Set("lm", {"train": "tinyshakespeare/input.txt"}, [40000], model="char_lstm"),
    Set("lm", {"train": "tinyshakespeare/input.txt", "format": "play"}, [7222], model="char_lstm"),
    Set("lm", {"train": "tff_shakespeare"}, [16068, 2356], clients=715, model="char_lstm"),
    Set("lm", {"train": "wikitext2/valid.txt", "test": "wikitext2/test.txt"}, [3760, 4358]),
    Set("lm", {"train": "dolly"}, [20708, 160], clients=9),
    Set("lm", {"train": "alpaca"}, [999]),
    Set("lm", {"train": "chat/v1_sft_demo.jsonl"}, [500]),
    Set("lm", {"train": "chat/kto_en_demo.json"}, [300]),
    Set("lm", {"train": "squad"}, [1190]),
    Set("lm", {"train": "drop"}, [947]),
    Set("lm", {"train": "xsum"}, [1000]),
    Set("lm", {"train": "fewglue/ReCoRD"}, [32]),
    Set("dpo", {"train": "dpo_mix"}, [300]),
    Set("dpo", {"train": "dpo_politeness"}, [1100]),
]


def counts(binary: Path, folder: Path, known: Set) -> tuple[list[int], int, int]:
    """Run a round, and give the counts that the run prints."""
    paths = {key: str(folder / known.data[key]) for key in ("train", "test") if key in known.data}
    experiment = {
        "task": known.task,
        "rounds": 1,
        "evaluate_every": 0,
        "clients_per_round": 1,
        "data": known.data | paths,
        "model": {"name": known.model or (DECODER if known.task in {"lm", "dpo"} else ENCODER)},
        "client": {"steps": 1, "batch_size": 2},
    }
    with tempfile.TemporaryDirectory() as name:
        file = Path(name) / "experiment.yaml"
        file.write_text(json.dumps(experiment))
        command: list[str | Path] = [binary, "run", file, "--output", Path(name) / "run"]
        said = subprocess.run(command, check=False, capture_output=True, text=True)
    if said.returncode:
        sys.exit(said.stderr)

    def numbers(name: str) -> list[int]:
        line = re.search(rf"^{name}: +([^:\n]*)", said.stdout, re.MULTILINE)
        return [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", line[1])] if line else [0]

    return numbers("rows"), numbers("classes")[0], numbers("clients")[1] if known.clients else 0


def main() -> None:
    """Print a line for each set, and fail if a count is not the published one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/fedmpi")
    arguments = parser.parse_args()
    present = [known for known in SETS if any(arguments.folder.glob(known.data["train"]))]
    wrong = 0
    for known in present:
        found, expected = counts(arguments.binary, arguments.folder.resolve(), known), known[2:5]
        verdict = "as published" if found == expected else f"EXPECTED {expected}"
        print(f"{known.data['train']:30} rows {found[0]!s:22} classes {found[1]:<3} clients {found[2]:<4} {verdict}")
        wrong += found != expected
    print(f"{len(present)} sets, {wrong} with other counts")
    sys.exit(1 if wrong or not present else 0)


if __name__ == "__main__":
    main()
