"""The inputs of `run.py`, as files that both sides read. They are generated, so nothing was tuned to them.

The large networks have random weights, which cost what trained ones do. Their labels are their own answers.
"""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import a3d

NETWORKS = {"ViT": "vit_small_patch32_224", "ConvNeXt": "convnext_atto", "MobileNet": "mobilenetv3_small_100"}


def sample(n, device):
    """The embedded model and its first images."""
    from a3d.models.blueprint import load_model

    home = Path(a3d.__file__).parent
    arrays = np.load(home / "data/sample/test.npz")
    images, labels = (torch.from_numpy(arrays[name][:n]).to(device) for name in ("images", "labels"))
    return load_model(home / "models/sample.safetensors").to(device), images[:, None] / 255, labels.long()


def colours(n, seed=0):
    """A file of 32 px images to learn from."""
    if not (path := Path(f"colours-{n}-{seed}.npz")).exists():
        np.savez(
            path,
            images=np.random.default_rng(seed).integers(256, size=(n, 32, 32, 3), dtype="u1"),
            labels=np.arange(n) % 10,
        )
    return path


def batches(n, size, device):
    arrays = np.load(colours(n))
    images, labels = (torch.from_numpy(arrays[name]).to(device) for name in ("images", "labels"))
    return list(zip((images.permute(0, 3, 1, 2).contiguous() / 255).split(size), labels.split(size), strict=True))


def photograph(number):
    """A JPEG file with the size and about the bytes of one of ImageNet's."""
    if not (path := Path(f"{number}.jpg")).exists():
        draw = np.random.default_rng(number)
        coarse = Image.fromarray(draw.integers(256, size=(6, 8, 3), dtype="u1")).resize((500, 375))
        Image.fromarray((np.asarray(coarse) + draw.normal(0, 12, (375, 500, 1))).clip(0, 255).astype("u1")).save(
            path, quality=90
        )
    return path


def network(name):
    """A timm network that takes pixels, and its transform."""
    import timm
    from torchvision.transforms import Compose, Normalize

    weights = Path(f"{name}.pt")
    model = timm.create_model(NETWORKS[name], checkpoint_path=weights if weights.exists() else None)
    *steps, normalise = timm.data.create_transform(**timm.data.resolve_data_config(model.pretrained_cfg)).transforms
    whole = torch.nn.Sequential(Normalize(normalise.mean.tolist(), normalise.std.tolist()), model)
    transform = Compose(steps)
    if not weights.exists():
        for layer in model.modules():
            layer.momentum = 1.0  # Without its statistics, batch norm would let the signal die out.
        whole(torch.stack([transform(Image.open(photograph(at))) for at in range(8)]))
        torch.save(model.state_dict(), weights)
    return whole.eval(), transform


@torch.no_grad()
def folder(name, n, device):
    """A folder of classes."""
    if not (root := Path(f"{name}-{n}")).exists():
        model, transform = network(name)
        for part in torch.arange(n).split(50):
            paths = list(map(photograph, part.tolist()))
            labels = model.to(device)(torch.stack([transform(Image.open(path)) for path in paths]).to(device)).argmax(1)
            for path, label in zip(paths, labels.tolist(), strict=True):
                (root / str(label)).mkdir(parents=True, exist_ok=True)
                os.link(path, root / str(label) / path)
    return root


def loaded(name, n, device):
    """That network, and that folder's batches from torchvision's loader."""
    from torchvision.datasets import ImageFolder

    model, transform = network(name)
    files = ImageFolder(folder(name, n, device), transform, lambda at: int(files.classes[at]))
    loader = torch.utils.data.DataLoader(files, 32 if device == "cpu" else 128)
    return model.to(device), ([part.to(device) for part in batch] for batch in loader)
