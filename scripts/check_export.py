"""Opens a run's model in transformers, peft or PyTorch, scores it on the run's test file, and compares the metrics.

The metrics come from scikit-learn and seqeval. No test text may be longer than the run's `data.max_length`.
It needs the packages in scripts/requirements.txt, and exits with 1 if a metric differs.
"""

import argparse
import csv
import gzip
import itertools
import json
import math
import string
import sys
from pathlib import Path
from typing import Any

import peft
import seqeval.metrics
import sklearn.metrics
import torch
import transformers
import yaml
from safetensors.torch import load_file
from torch import nn

TOLERANCE = 1e-4
ALPHABET = f"\n !\"&'(),-.{string.digits}:;>?{string.ascii_uppercase}[]{string.ascii_lowercase}}}"
Settings = dict[str, Any]
Metrics = dict[str, float]


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Read a JSON, JSON Lines, CSV, TSV or CoNLL file."""
    lines = path.read_text().splitlines(keepends=True)
    if path.suffix == ".json":
        return list(json.loads("".join(lines)))
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in lines]
    if path.suffix == ".csv":
        return list(csv.DictReader(lines))
    if path.suffix == ".tsv":
        return list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))
    groups = itertools.groupby((line.split() for line in lines if not line.startswith("-DOCSTART-")), bool)
    columns = [list(zip(*words, strict=True)) for is_sentence, words in groups if is_sentence]
    return [{"tokens": list(sentence[0]), "tags": list(sentence[-1])} for sentence in columns]


def fill(field: str, row: dict[str, Any]) -> str:
    """Give a column's value, or a template's text."""
    return field.format(**row) if "{" in field else str(row[field])


def load(folder: Path, head: str) -> tuple[nn.Module, transformers.PreTrainedTokenizerBase]:
    """Open a full model or an adapter, the way the manual says to."""
    if (folder / "adapter_config.json").exists():
        config = transformers.AutoConfig.from_pretrained(folder)
        model = getattr(peft, f"AutoPeftModelFor{head}").from_pretrained(
            folder, id2label=config.id2label, dtype="float32"
        )
    else:
        model, report = getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder, output_loading_info=True)
        if any(report.values()):
            sys.exit(f"transformers did not take the weights as they are: {report}")
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def class_metrics(expected: list[str], found: list[str]) -> Metrics:
    """Score predicted classes."""
    return {
        "accuracy": sklearn.metrics.accuracy_score(expected, found),
        "f1": sklearn.metrics.f1_score(expected, found, average="macro"),
        "matthews": sklearn.metrics.matthews_corrcoef(expected, found),
    }


def images(folder: Path, data: Settings) -> Metrics:
    """Score a built-in model, as an `nn.Sequential`, on gzipped IDX files."""
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    shape, names = config["images"]["shape"], list(config["id2label"].values())

    def convolution(channels: int, side: int, padding: int = 0) -> list[nn.Module]:
        return [nn.LazyConv2d(channels, side, padding=padding), nn.ReLU()]

    def hidden(width: int) -> list[nn.Module]:
        return [nn.LazyLinear(width), nn.ReLU()]

    pool, flat, plain = nn.MaxPool2d(2), nn.Flatten(), [*convolution(32, 3), *convolution(64, 3)]
    body = {
        "mlp": [flat, *hidden(200), *hidden(200)],
        "cnn": [*plain, pool, nn.Dropout(0.25), flat, *hidden(128), nn.Dropout(0.5)],
        "cnn_fashion": [*plain, pool, flat, *hidden(128)],
        "cnn_mnist": [*convolution(16, 5, 2), pool, *convolution(32, 5, 2), pool, flat],
        "lenet": [*convolution(6, 5), pool, *convolution(16, 5), pool, flat, *hidden(120), *hidden(84)],
    }[config["model_type"]]
    model = nn.Sequential(*body, nn.LazyLinear(len(names))).eval()
    model.load_state_dict(weights)
    pixels = torch.frombuffer(bytearray(gzip.decompress(Path(data["test"]).read_bytes())[16:]), dtype=torch.uint8)
    labels = gzip.decompress(Path(data["test"].replace("images-idx3", "labels-idx1")).read_bytes())[8:]
    inputs = (pixels.view(-1, *shape) - config["images"]["mean"][0]) / config["images"]["deviation"][0]
    found = torch.cat([model(batch).argmax(1) for batch in inputs.split(500)])
    return class_metrics([str(label) for label in labels], [names[at] for at in found])


def classification(folder: Path, data: Settings) -> Metrics:
    """Score texts, pairs of texts or images."""
    if "text" not in data:
        return images(folder, data)
    (model, tokenizer), rows = load(folder, "SequenceClassification"), read_rows(Path(data["test"]))
    fields = data["text"] if isinstance(data["text"], list) else [data["text"]]
    inputs = (tokenizer(*(fill(field, row) for field in fields), return_tensors="pt") for row in rows)
    found = [model.config.id2label[model(**one).logits.argmax().item()] for one in inputs]
    return class_metrics([fill(data["label"], row) for row in rows], found)


def tagging(folder: Path, data: Settings) -> Metrics:
    """Score the tag at each word's first piece."""
    (model, tokenizer), rows = load(folder, "TokenClassification"), read_rows(Path(data["test"]))
    expected, found = [row[data["label"]] for row in rows], []
    for words in (row[data["text"]] for row in rows):
        inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        # A prompt's own positions come first.
        classes = model(**inputs).logits[0, -inputs.input_ids.shape[1] :].argmax(1).tolist()
        found.append([model.config.id2label[classes[inputs.word_ids().index(word)]] for word in range(len(words))])
    names = ["f1", "precision", "recall", "accuracy"]
    return {name: getattr(seqeval.metrics, f"{name}_score")(expected, found) for name in names}


def characters(folder: Path, data: Settings) -> Metrics:
    """Score `char_lstm` on texts, each with a line break after it."""
    layers = {"embedding": nn.Embedding(80, 8), "lstm": nn.LSTM(8, 256, 2), "output": nn.Linear(256, 80)}
    model, rows = nn.ModuleDict(layers), read_rows(Path(data["test"]))
    model.load_state_dict(load_file(folder / "model.safetensors"))
    texts = [torch.tensor([ALPHABET.index(letter) for letter in fill(data["text"], row) + "\n"]) for row in rows]
    scores = torch.cat([model.output(model.lstm(model.embedding(ids[:-1]))[0]) for ids in texts])
    targets = torch.cat([ids[1:] for ids in texts])
    accuracy = (scores.argmax(1) == targets).double().mean()
    return {"loss": float(nn.functional.cross_entropy(scores, targets)), "accuracy": float(accuracy)}


def lm(folder: Path, data: Settings) -> Metrics:
    """Score responses, or whole texts, each with the end token after it."""
    if json.loads((folder / "config.json").read_text())["model_type"] == "char_lstm":
        return characters(folder, data)
    (model, tokenizer), loss, count = load(folder, "CausalLM"), 0.0, 0
    for row in read_rows(Path(data["test"])):
        ids = tokenizer(fill(data.get("prompt") or data["text"], row)).input_ids
        first = len(ids) if "prompt" in data else 1
        if "prompt" in data:
            ids += tokenizer(fill(data["response"], row), add_special_tokens=False).input_ids
        ids = torch.tensor([*ids, tokenizer.eos_token_id])
        scores = model(input_ids=ids[None], attention_mask=torch.ones_like(ids[None])).logits[0, -len(ids) :]
        loss += nn.functional.cross_entropy(scores[first - 1 : -1], ids[first:], reduction="sum")
        count += len(ids) - first
    return {"loss": float(loss / count), "perplexity": math.exp(loss / count)}


def main() -> None:
    """Print both values of each metric."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    agreed = True
    for run in parser.parse_args().runs:
        experiment = yaml.safe_load((run / "config.yaml").read_text())
        ours = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        score = {"classification": classification, "tagging": tagging, "lm": lm}[experiment["task"]]
        for name, theirs in score(run / "model", experiment["data"]).items():
            agreed &= math.isclose(ours[f"test_{name}"], theirs, rel_tol=TOLERANCE)
            print(f"{run}: test_{name} {ours[f'test_{name}']:.6f} in fedmpi, {theirs:.6f} here", flush=True)
    sys.exit(0 if agreed else 1)


if __name__ == "__main__":
    main()
