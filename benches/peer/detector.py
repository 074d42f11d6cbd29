"""fedmpi's `yolov5` at its usual size, with its loss, in PyTorch. Images are decoded once, before the clock starts."""

from pathlib import Path

import torch
import yaml
from torch import Tensor, nn
from torch.nn import functional
from torchvision.io import ImageReadMode, decode_image
from torchvision.ops import box_convert, complete_box_iou_loss
from workloads import Config, Workload

STRIDES = (8, 16, 32)
ANCHORS = torch.tensor([10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326]).view(3, 3, 2)
OBJECT_WEIGHTS = (4.0, 1.0, 0.4)
MOST_RATIO = 4


def unit(inputs: int, outputs: int, side: int = 1, stride: int = 1) -> nn.Module:
    """Make a convolution with its norm and activation."""
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.Hardswish(inplace=True))


class Csp(nn.Module):
    """Half of the channels pass through bottlenecks, and half go round them."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, *, adds_input: bool = False) -> None:
        """Give it `depth` bottlenecks."""
        super().__init__()
        half, self.adds_input = outputs // 2, adds_input
        self.entry, self.around = unit(inputs, half), nn.Conv2d(inputs, half, 1, bias=False)
        self.bottlenecks = nn.ModuleList(nn.Sequential(unit(half, half), unit(half, half, 3)) for _ in range(depth))
        self.last = nn.Conv2d(half, half, 1, bias=False)
        self.exit = nn.Sequential(nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1, inplace=True), unit(outputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        """Join the halves."""
        deep = self.entry(x)
        for bottleneck in self.bottlenecks:
            deep = deep + bottleneck(deep) if self.adds_input else bottleneck(deep)
        return self.exit(torch.cat([self.last(deep), self.around(x)], 1))


class Detector(nn.Module):
    """A backbone, a way up and a way down."""

    def __init__(self, classes: int) -> None:
        """Start the heads from fedmpi's priors."""
        super().__init__()
        stem = [unit(12, 32, 3), unit(32, 64, 3, 2), Csp(64, 64, adds_input=True)]
        self.to_fine = nn.Sequential(*stem, unit(64, 128, 3, 2), Csp(128, 128, 3, adds_input=True))
        self.to_middle = nn.Sequential(unit(128, 256, 3, 2), Csp(256, 256, 3, adds_input=True))
        self.to_pools = nn.Sequential(unit(256, 512, 3, 2), unit(512, 256))
        self.to_coarse = nn.Sequential(unit(1024, 512), Csp(512, 512), unit(512, 256))
        self.up = nn.Sequential(Csp(512, 256), unit(256, 128))
        self.down = nn.ModuleList([nn.Upsample(scale_factor=2), unit(128, 128, 3, 2), unit(256, 256, 3, 2)])
        self.levels = nn.ModuleList([Csp(256, 128), Csp(256, 256), Csp(512, 512)])
        heads = [nn.Conv2d(inputs, 3 * (5 + classes), 1) for inputs in (128, 256, 512)]
        for head, stride in zip(heads, STRIDES, strict=True):
            odds = torch.tensor([1.0] * 4 + [8 / (640 / stride) ** 2] + [1 / classes] * classes)
            head.bias = nn.Parameter(odds.log().repeat(3))
        self.heads = nn.ModuleList(heads)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Give each level's `[images, rows, columns, anchors, outputs]`."""
        fine = self.to_fine(functional.pixel_unshuffle(images, 2))
        middle = self.to_middle(fine)
        x = self.to_pools(middle)
        pools = (functional.max_pool2d(x, side, 1, side // 2) for side in (5, 9, 13))
        coarse = self.to_coarse(torch.cat([x, *pools], 1))
        x = middle = self.up(torch.cat([functional.interpolate(coarse, scale_factor=2), middle], 1))
        scores = []
        for down, level, head, across in zip(self.down, self.levels, self.heads, (fine, middle, coarse), strict=True):
            x = level(torch.cat([down(x), across], 1))
            scores.append(head(x).permute(0, 2, 3, 1).unflatten(3, (3, -1)))
        return scores


def level_loss(scores: Tensor, objects: Tensor, level: int) -> Tensor:
    """Each object is its image's number, its class, its centre and its size."""
    anchors, boxes = ANCHORS[level].to(scores) / STRIDES[level], objects[:, 2:] / STRIDES[level]
    ratios = boxes[:, None, 2:] / anchors
    own, anchor = (ratios.maximum(1 / ratios).amax(2) < MOST_RATIO).nonzero().unbind(1)
    corners = boxes[own, :2].floor()
    towards = (2 * boxes[own, :2].frac()).floor() * 2 - 1
    cells = corners + towards * scores.new_tensor([[0, 0], [1, 0], [0, 1]])[:, None]
    neighbour, pair = ((cells >= 0) & (cells < scores.shape[1])).all(2).nonzero().unbind(1)
    own, anchor, cells = own[pair], anchor[pair], cells[neighbour, pair]
    places = (objects[own, 0].long(), cells[:, 1].long(), cells[:, 0].long(), anchor)
    matched = scores[places]
    shares = matched[:, :4].sigmoid() * 2
    found = torch.cat([shares[:, :2] - 0.5 + cells, shares[:, 2:].square() * anchors[anchor]], 1)
    misses = complete_box_iou_loss(*(box_convert(some, "cxcywh", "xyxy") for some in (found, boxes[own])))
    wanted = scores.new_zeros(scores.shape[:4]).index_put_(places, (1 - misses.detach()).clamp(0))
    classes = functional.one_hot(objects[own, 1].long(), scores.shape[4] - 5).to(scores)
    of_classes = functional.binary_cross_entropy_with_logits(matched[:, 5:], classes, reduction="sum") * 0.5 / 80
    of_objects = functional.binary_cross_entropy_with_logits(scores[..., 4], wanted) * OBJECT_WEIGHTS[level]
    return of_objects + (0.05 * misses.sum() + of_classes) / max(len(misses), 1)


def read_scene(image: Path, side: int) -> tuple[Tensor, Tensor]:
    """Fit an image into a grey square, and give its objects in that one's pixels."""
    pixels = decode_image(str(image), ImageReadMode.RGB) / 255
    height, width = (round(length * side / max(pixels.shape[1:])) for length in pixels.shape[1:])
    square = torch.full((3, side, side), 114 / 255)
    square[:, :height, :width] = functional.interpolate(pixels[None], (height, width), mode="bilinear")[0]
    labels = image.parents[2] / "labels" / image.parent.name / f"{image.stem}.txt"
    numbers = torch.tensor([float(word) for word in labels.read_text().split()] if labels.exists() else [])
    return square, numbers.view(-1, 5) * torch.tensor([1, width, height, width, height])


def detection(config: Config) -> Workload:
    """Read a data set of YOLO's by its YAML file."""
    path = config["data"]["train"]
    description = yaml.safe_load(path.read_text())
    images = sorted((path.parent / description["train"]).iterdir())
    model = Detector(len(description["names"]))
    model.to(memory_format=torch.channels_last)

    def collate(scenes: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
        objects = [functional.pad(own, (1, 0), value=number) for number, (_, own) in enumerate(scenes)]
        squares = torch.stack([square for square, _ in scenes])
        return [squares.contiguous(memory_format=torch.channels_last), torch.cat(objects)]

    def loss(squares: Tensor, objects: Tensor) -> Tensor:
        mean = torch.stack([level_loss(scores, objects, level) for level, scores in enumerate(model(squares))]).sum()
        # A step descends the images' sum, and the figure is their mean.
        return mean.detach() + (mean - mean.detach()) * len(squares)

    return Workload(model, [read_scene(image, config["data"]["image_size"]) for image in images], collate, loss)
