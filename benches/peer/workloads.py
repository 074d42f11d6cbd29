"""Builds a workload file's data, model and loss with PyTorch, transformers and peft."""

import csv
import gzip
import importlib
import itertools
import json
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import yaml
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

IGNORED = -100
DPO_BETA = 0.1
Config = dict[str, Any]


@dataclass
class Workload:
    """A model with its examples, and how a batch is made and scored."""

    model: nn.Module
    examples: list[Any]
    collate: Callable[[list[Any]], list[Tensor]]
    loss: Callable[..., Tensor]


def read_config(path: Path) -> Config:
    """Read a workload file."""
    config: Config = yaml.safe_load(path.read_text())
    config["data"]["train"] = path.parent / config["data"]["train"]
    return config


def build(config: Config) -> Workload:
    """Load the data and the model."""
    if config["model"]["name"] in IMAGE_MODELS:
        return image_classification(config)
    if config["model"]["name"] == "char_lstm":
        return next_character(config)
    if config["task"] == "detection":
        from detector import detection

        return detection(config)
    return TEXT_TASKS[config["task"]](config)


class Block(nn.Module):
    """A ResNet's basic block."""

    def __init__(self, inputs: int, outputs: int) -> None:
        """Halve the image where it adds channels."""
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            *unit(inputs, outputs, 3, stride), nn.ReLU(inplace=True), *unit(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Sequential(*(unit(inputs, outputs, 1, stride) if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        """Add in place, as torchvision does."""
        return self.branch(x).add_(self.shortcut(x)).relu_()


def unit(inputs: int, outputs: int, side: int, stride: int) -> list[nn.Module]:
    """Make a convolution with torchvision's first values, and its batch norm."""
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return [convolution, nn.BatchNorm2d(outputs)]


IMAGE_MODELS: dict[str, Callable[[int, int], list[nn.Module]]] = {
    "mlp": lambda channels, side: [
        nn.Flatten(),
        nn.Linear(channels * side**2, 200),
        nn.ReLU(),
        nn.Linear(200, 200),
        nn.ReLU(),
        nn.Linear(200, 10),
    ],
    "cnn": lambda channels, side: [
        nn.Conv2d(channels, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(64 * ((side - 4) // 2) ** 2, 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, 10),
    ],
    "cnn_mnist": lambda channels, side: [
        nn.Conv2d(channels, 16, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * (side // 4) ** 2, 10),
    ],
    "resnet20": lambda channels, _: [
        *unit(channels, 16, 3, 1),
        nn.ReLU(inplace=True),
        *(Block(*pair) for pair in itertools.pairwise([16] * 4 + [32] * 3 + [64] * 3)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    ],
    "resnet18": lambda *_: [importlib.import_module("torchvision.models").resnet18(num_classes=10)],
}


def read_images(path: Path) -> tuple[Tensor, Tensor]:
    """Read class folders or an IDX file."""
    if path.is_dir():
        from torchvision.io import ImageReadMode, decode_image

        folders = sorted(path.iterdir())
        files = [(file, label) for label, folder in enumerate(folders) for file in sorted(folder.iterdir())]
        pixels = torch.stack([decode_image(str(file), ImageReadMode.RGB) for file, _ in files])
        return pixels, torch.tensor([label for _, label in files])

    def idx(file: Path, header: int) -> Tensor:
        return torch.tensor(np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header))

    labels = path.with_name(path.name.replace("images-idx3", "labels-idx1"))
    return idx(path, 16).view(-1, 1, 28, 28), idx(labels, 8).long()


def image_classification(config: Config) -> Workload:
    """Normalise by the training set."""
    pixels, labels = read_images(config["data"]["train"])
    pixels = pixels.float()
    if side := config["data"].get("image_size"):
        pixels = functional.interpolate(pixels, side, mode="bilinear")
    pixels = (pixels - pixels.mean((0, 2, 3), keepdim=True)) / pixels.std((0, 2, 3), keepdim=True)
    model = nn.Sequential(*IMAGE_MODELS[config["model"]["name"]](pixels.shape[1], pixels.shape[2]))
    model.to(memory_format=torch.channels_last)  # The faster layout, on CPU and GPU alike.
    return Workload(
        model,
        list(range(len(labels))),
        lambda rows: [pixels[rows].contiguous(memory_format=torch.channels_last), labels[rows]],
        lambda images, targets: functional.cross_entropy(model(images), targets),
    )


def next_character(config: Config) -> Workload:
    """Cut the text into pieces of one length."""
    symbols, ids = np.unique(list(config["data"]["train"].read_text()), return_inverse=True)
    pieces = torch.tensor(ids).unfold(0, config["data"]["max_length"], config["data"]["max_length"])
    embedding, lstm = nn.Embedding(len(symbols), 8), nn.LSTM(8, 256, 2, batch_first=True)
    output = nn.Linear(256, len(symbols))

    def loss(ids: Tensor) -> Tensor:
        return functional.cross_entropy(output(lstm(embedding(ids[:, :-1]))[0]).flatten(0, 1), ids[:, 1:].flatten())

    model = nn.ModuleList([embedding, lstm, output])
    return Workload(model, list(range(len(pieces))), lambda rows: [pieces[rows]], loss)


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Read JSON, CSV, TSV, or an archive with class folders for training."""
    if path.suffix == ".gz":
        with tarfile.open(path) as archive:
            files = ((Path(own.name).parts, archive.extractfile(own)) for own in archive if "train" in own.name)
            return [{"text": file.read().decode("latin-1"), "label": parts[-2]} for parts, file in files if file]
    if path.suffix == ".json":
        return list(json.loads(path.read_text()))
    dialect: Config = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if path.suffix == ".tsv" else {}
    with path.open(newline="") as file:
        return list(csv.DictReader(file, **dialect))


def column(rows: list[dict[str, Any]], source: str) -> list[str]:
    """`source` is a column's name, or text with `{column}` placeholders."""
    return [source.format(**row) if "{" in source else row[source] for row in rows]


def pretrained(config: Config, head: str, **options: int) -> tuple[nn.Module, Any]:
    """Load a model, with its adapter, and its tokenizer."""
    import transformers

    name = config["model"]["name"]
    model = getattr(transformers, head).from_pretrained(name, dtype=torch.float32, **options)
    model.config.use_cache = False
    if adapter := config["model"].get("adapter"):
        import peft

        lora = peft.LoraConfig(r=adapter["rank"], lora_alpha=adapter["alpha"], target_modules=adapter["targets"])
        model = peft.get_peft_model(model, lora)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def pad(examples: list[tuple[list[int], Any]]) -> list[Tensor]:
    """Pad to the batch's longest example: ids, attention mask, and labels per example or per token."""
    ids, labels = ([torch.tensor(part) for part in parts] for parts in zip(*examples, strict=True))
    mask = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True)
    targets = pad_sequence(labels, batch_first=True, padding_value=IGNORED) if labels[0].dim() else torch.stack(labels)
    return [pad_sequence(ids, batch_first=True), mask, targets]


def supervised(model: nn.Module, examples: list[Any]) -> Workload:
    """Use the model's own loss."""
    return Workload(
        model, examples, pad, lambda ids, mask, labels: model(input_ids=ids, attention_mask=mask, labels=labels).loss
    )


def text_classification(config: Config) -> Workload:
    """Sort the classes by name."""
    data = config["data"]
    rows = read_rows(data["train"])
    names, labels = np.unique(column(rows, data["label"]), return_inverse=True)
    model, tokenizer = pretrained(config, "AutoModelForSequenceClassification", num_labels=len(names))
    ids = tokenizer(column(rows, data["text"]), truncation=True, max_length=data["max_length"]).input_ids
    return supervised(model, list(zip(ids, labels.tolist(), strict=True)))


def tagging(config: Config) -> Workload:
    """Read each word's tag at its first piece."""
    data = config["data"]
    sentences: list[list[list[str]]] = [[]]
    for fields in map(str.split, data["train"].read_text().splitlines()):
        if fields and fields[0] != "-DOCSTART-":
            sentences[-1].append(fields)
        elif sentences[-1]:
            sentences.append([])
    sentences = [sentence for sentence in sentences if sentence]
    tags = sorted({fields[-1] for sentence in sentences for fields in sentence})
    model, tokenizer = pretrained(config, "AutoModelForTokenClassification", num_labels=len(tags))
    words = [[fields[0] for fields in sentence] for sentence in sentences]
    encoded = tokenizer(words, is_split_into_words=True, truncation=True, max_length=data["max_length"])

    def first_piece_labels(index: int) -> list[int]:
        owners = encoded.word_ids(index)
        return [
            IGNORED if word in (None, previous) else tags.index(sentences[index][word][-1])
            for word, previous in zip(owners, [None, *owners], strict=False)
        ]

    return supervised(model, [(ids, first_piece_labels(index)) for index, ids in enumerate(encoded.input_ids)])


def completions(data: Config, tokenizer: "PreTrainedTokenizerBase", reply: str) -> list[tuple[list[int], list[int]]]:
    """Cut a long prompt at its start, so that up to half of the length is left for the reply."""
    rows, limit = read_rows(data["train"]), data["max_length"]
    examples = []
    for asked, given in zip(*(tokenizer(column(rows, data[key])).input_ids for key in ("prompt", reply)), strict=True):
        answer = [*given, tokenizer.eos_token_id][: max(limit - len(asked), limit // 2)]
        prompt = asked[len(answer) - limit :]
        examples.append((prompt + answer, [IGNORED] * len(prompt) + answer))
    return examples


def instruction_tuning(config: Config) -> Workload:
    """Learn the responses alone."""
    model, tokenizer = pretrained(config, "AutoModelForCausalLM")
    return supervised(model, completions(config["data"], tokenizer, "response"))


def dpo(config: Config) -> Workload:
    """Take the model without its adapter as the reference."""
    model, tokenizer = pretrained(config, "AutoModelForCausalLM")
    pairs = list(zip(*(completions(config["data"], tokenizer, reply) for reply in ("chosen", "rejected")), strict=True))

    def margin(ids: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        logits = model(input_ids=ids, attention_mask=mask).logits[:, :-1]
        losses = functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
        chosen, rejected = losses.view(len(ids), -1).sum(1).chunk(2)
        return rejected - chosen

    def loss(*batch: Tensor) -> Tensor:
        with torch.no_grad(), model.disable_adapter():
            reference = margin(*batch)
        return -functional.logsigmoid(DPO_BETA * (margin(*batch) - reference)).mean()

    return Workload(model, pairs, lambda batch: pad([pair[side] for side in (0, 1) for pair in batch]), loss)


def prompted_classification(config: Config) -> Workload:
    """Compute only the label words' logits."""
    data = config["data"]
    model, tokenizer = pretrained(config, "AutoModelForCausalLM")
    rows, classes = read_rows(data["train"]), list(data["label_words"])
    words = [tokenizer(word).input_ids[-1] for word in data["label_words"].values()]
    prompts = [ids[-data["max_length"] :] for ids in tokenizer(column(rows, data["prompt"])).input_ids]

    def loss(ids: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        hidden = model.base_model(input_ids=ids, attention_mask=mask).last_hidden_state
        last = hidden[torch.arange(len(ids)), mask.sum(1) - 1]
        return functional.cross_entropy(last @ model.get_output_embeddings().weight[words].T, labels)

    return Workload(model, list(zip(prompts, map(classes.index, column(rows, data["label"])), strict=True)), pad, loss)


TEXT_TASKS: dict[str, Callable[[Config], Workload]] = {
    "classification": text_classification,
    "tagging": tagging,
    "lm": instruction_tuning,
    "dpo": dpo,
    "prompted_classification": prompted_classification,
}
