"""Compares a run on images with other software, and exits with 1 if they disagree.

  model RUN            Its model/, opened in transformers or timm, against what `fedmpi evaluate RUN` wrote.
  boxes FILE SCORES    pycocotools' mAP of the predictions that `fedmpi evaluate` wrote, against what it printed.
  recipe RUN...        experiments/resnet.yaml in plain PyTorch, once for each of these runs of it.

It needs the packages in scripts/requirements.txt.
"""

import argparse
import copy
import json
import math
import sys
from pathlib import Path
from statistics import mean
from typing import Any

import timm
import torch
import transformers
import yaml
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torch.nn import functional

sys.path.append(str(Path(__file__).parents[1] / "benches/peer"))
import workloads


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Read JSON Lines."""
    return [json.loads(line) for line in path.read_text().splitlines()]


@torch.no_grad()
def check_model(run: Path) -> bool:
    """Score the class folders in `data.test` with the other library's own preprocessing."""
    folder, config = run / "model", json.loads((run / "model/config.json").read_text())
    files = sorted(Path(yaml.safe_load((run / "config.yaml").read_text())["data"]["test"]).glob("*/*"))
    gaps = []
    if "pretrained_cfg" in config:
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(folder).eval()
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
    for line in read_lines(run / "predictions/test.jsonl"):
        image = Image.open(files[line["row"]]).convert("RGB")
        if "pretrained_cfg" in config:
            scores = model(transform(image)[None])
        else:
            scores = model(**processor(image, return_tensors="pt")).logits
        loss = functional.cross_entropy(scores, torch.tensor([config["label2id"][line["label"]]]))
        gaps.append(abs(loss.item() - line["loss"]))
    print(f"{len(gaps)} images: their losses differ by {mean(gaps):.1e} on average, and {max(gaps):.1e} at most")
    tolerance = 0.01  # JPEG decoders and scalers round some pixels differently.
    return bool(mean(gaps) < tolerance)


def check_boxes(predictions: Path, printed: Path) -> bool:
    """Read the true boxes from the label files, and the classes from the run that the predictions are in."""
    classes = json.loads((predictions.parents[1] / "model/config.json").read_text())["label2id"]
    objects: list[dict[str, Any]] = []
    found, lines = [], read_lines(predictions)
    for number, line in enumerate(lines):
        size = Image.open(line["image"]).size
        labels = Path("/labels/".join(line["image"].rsplit("/images/", 1))).with_suffix(".txt")
        for row in labels.read_text().splitlines() if labels.exists() else []:
            kind, x, y, width, height = map(float, row.split())
            box = [
                share * side
                for share, side in zip([x - width / 2, y - height / 2, width, height], size * 2, strict=True)
            ]
            entry = {"image_id": number, "category_id": int(kind), "bbox": box, "area": box[2] * box[3]}
            objects.append(entry | {"id": len(objects) + 1, "iscrowd": 0})
        for own in line["boxes"]:
            left, top, right, bottom = own["box"]
            entry = {"image_id": number, "category_id": classes[own["class"]], "score": own["confidence"]}
            found.append(entry | {"bbox": [left, top, right - left, bottom - top]})
    truth = COCO()
    images, categories = ([{"id": number} for number in range(len(all_of))] for all_of in (lines, classes))
    truth.dataset = {"info": {}, "images": images, "categories": categories, "annotations": objects}
    truth.createIndex()
    scores = COCOeval(truth, truth.loadRes(found), "bbox")
    scores.evaluate()
    scores.accumulate()
    scores.summarize()
    ours, tolerance = dict(map(str.split, printed.read_text().splitlines())), 0.001
    theirs = {"map": scores.stats[0], "map50": scores.stats[1]}
    print("; ".join(f"{name}: fedmpi {ours[name]}, pycocotools {value:.6f}" for name, value in theirs.items()))
    return all(abs(float(ours[name]) - value) < tolerance for name, value in theirs.items())


def fedavg(config: dict[str, Any]) -> float:
    """Train ResNet-20 on equal clients, and give its test accuracy."""
    torch.manual_seed(config["seed"])
    (pixels, labels), (test, test_labels) = (
        workloads.read_images(Path(config["data"]["train"]) / split) for split in ("train", "test")
    )
    deviation, centre = torch.std_mean(pixels.float(), (0, 2, 3), keepdim=True)
    pixels, test = (
        ((own - centre) / deviation).contiguous(memory_format=torch.channels_last) for own in (pixels, test)
    )
    model = nn.Sequential(*workloads.IMAGE_MODELS["resnet20"](3, 32)).to(memory_format=torch.channels_last)
    clients, settings = torch.randperm(len(labels)).view(config["partition"]["clients"], -1), config["client"]
    for done in range(config["rounds"]):
        rate, ends = settings["lr"] * (1 + math.cos(math.pi * done / config["rounds"])) / 2, []
        for rows in clients[torch.randperm(len(clients))[: config["clients_per_round"]]]:
            own = copy.deepcopy(model)
            optimizer = torch.optim.SGD(own.parameters(), rate, settings["momentum"])
            for batch in rows[torch.randperm(len(rows))].split(settings["batch_size"]):
                optimizer.zero_grad()
                functional.cross_entropy(own(pixels[batch]), labels[batch]).backward()
                optimizer.step()
            ends.append(own.state_dict())
        model.load_state_dict({key: sum(end[key] for end in ends) / len(ends) for key in ends[0]})
    with torch.no_grad():
        predictions = torch.cat([model.eval()(part).argmax(1) for part in test.split(100)])
    return float((predictions == test_labels).float().mean())


def check_recipe(*runs: Path) -> bool:
    """Compare the means over the runs' seeds."""
    ours = [read_lines(run / "metrics.jsonl")[-1]["test_accuracy"] for run in runs]
    theirs = [round(fedavg(yaml.safe_load((run / "config.yaml").read_text())), 4) for run in runs]
    print(f"fedmpi {ours}, mean {mean(ours):.3f}; PyTorch {theirs}, mean {mean(theirs):.3f}")
    tolerance = 0.03
    return bool(abs(mean(ours) - mean(theirs)) < tolerance)


def main() -> None:
    """Run the check that the arguments name."""
    checks: dict[str, Any] = {"model": check_model, "boxes": check_boxes, "recipe": check_recipe}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("paths", type=Path, nargs="+")
    arguments = parser.parse_args()
    sys.exit(not checks[arguments.check](*arguments.paths))


if __name__ == "__main__":
    main()
