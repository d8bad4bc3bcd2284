"""Small models, and answers that are known without a3d."""

import numpy as np
import torch
from scipy.optimize import linprog
from torch import nn

from a3d.attacks.access.oracle import Bill, Oracle
from a3d.attacks.attack import Job
from a3d.attacks.goal import Batch
from a3d.core import seeding
from a3d.core.devices import Batcher
from a3d.core.threat import Threat

ORDER = {"linf": torch.inf, "l2": 2, "l1": 1}


def linear(classes=10, shape=(3, 6, 6), n=60):
    """A linear model, and images that it classifies right. A fifth of the pixels are at the edge of the box."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), classes)).eval()
    images = (1.25 * torch.rand(n, *shape) - 0.125).clamp(0, 1)
    with torch.no_grad():
        model[1].weight.normal_()
        model[1].bias.copy_(-model[1].weight.sum(1) / 2)
        return model, (images, model(images).argmax(1))


def convnet(classes=10, shape=(3, 8, 8), n=12, width=6, activation=nn.ReLU):
    """An untrained network with batch norm, and images that it classifies right."""
    layers = [nn.Conv2d(shape[0], width, 3, padding=1), nn.BatchNorm2d(width), activation(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(width * shape[1] * shape[2], classes))
    images = torch.randint(256, (n, *shape)) / 255
    with torch.no_grad():
        for _ in range(20):
            model(images)
        model[-1].weight.mul_(5)
        return model.eval(), (images, model(images).argmax(1))


def best_gain(weight, image, eps, norm):
    """The most that weight . (x - image) can be over the ball and the box, in float64."""
    size, room = np.abs(weight), np.where(weight > 0, 1 - image, image)
    if norm == "linf":
        return size @ np.minimum(room, eps)
    if norm == "l1":
        return -linprog(-size, np.ones((1, len(size))), [eps], bounds=np.stack([0 * room, room], 1)).fun
    low, high = 0, 1e6
    for _ in range(70):
        middle = (low + high) / 2
        low, high = (middle, high) if np.linalg.norm(np.minimum(middle * size, room)) <= eps else (low, middle)
    return size @ np.minimum(low * size, room)


def exactly_robust(model, data, eps, norm):
    weight, bias = (tensor.detach().double().numpy() for tensor in model[1].parameters())
    verdicts = []
    for image, label in zip(data[0].flatten(1).double().numpy(), data[1], strict=True):
        scores = weight @ image + bias
        rivals = (rival for rival in np.argsort(-scores) if rival != label)
        verdicts.append(
            all(best_gain(weight[r] - weight[label], image, eps, norm) < scores[label] - scores[r] for r in rivals)
        )
    return torch.tensor(verdicts)


def distance(examples, images, norm):
    return (examples.double() - images.double()).flatten(1).norm(ORDER[norm], dim=1)


def job(model, data, norm, eps, **options):
    """An assignment on the bare model, with none of what `evaluate` adds."""
    images, labels = data
    lines = torch.arange(len(images))
    oracle = Oracle(model, Batcher(len(images)), Bill.empty(len(images), images.device))
    return Job(oracle, Threat(norm, eps), Batch(images, labels, lines, seeding.keys(0, lines)), **options)


class Counted(nn.Module):
    """Counts the images that pass each way, through it or any copy of it."""

    def __init__(self, model):
        super().__init__()
        self.model, counts = model, {"forwards": 0, "backwards": 0}
        self.add = lambda way, rows: counts.update({way: counts[way] + len(rows)})
        self.counts = lambda: counts

    def forward(self, images):
        self.add("forwards", images)
        scores = self.model(images)
        if scores.requires_grad:
            scores.register_hook(lambda gradient: self.add("backwards", gradient))
        return scores
