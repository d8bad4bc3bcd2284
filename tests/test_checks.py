"""The checks beyond the attack, through `evaluate`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Counted, convnet
from PIL import Image
from torch import nn

import a3d
from a3d.cli.main import main
from a3d.core.statistics import around_mean, wilson
from a3d.evaluation import profile
from a3d.noise import corruptions, frost, sequences, system


class Watched(nn.Module):
    """Keeps what it is shown. Its class is the red channel's mean level."""

    def __init__(self, classes=256):
        super().__init__()
        self.classes, self.seen = classes, []

    def forward(self, images):
        self.seen += list((images * 255).round().byte())
        return -(255 * images[:, :1].mean((2, 3)) - torch.arange(self.classes)).abs()

    def saw(self, array):
        return any(np.array_equal(image.permute(1, 2, 0), array) for image in self.seen)


def photographs(folder, levels=(1, 0), size=(150, 140)):
    paths = [Path(folder, str(level), f"val_{level}.JPEG") for level in levels]
    for path in paths:
        path.parent.mkdir(parents=True)
        Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)).save(path)
    return paths


def test_all_checks_give_the_whole_profile_and_open_again(model, data, capsys):
    counted, (images, labels) = Counted(model), (part[:12] for part in data)
    result = a3d.evaluate(counted, (images, labels), checks="all", eps=0.1, out="all")
    scores = result.scores
    assert {"clean", "adversarial", "corruption/fog/3", "perturbation", "system", "jacobian", "hessian"} < scores.keys()
    cells = [scores[f"corruption/{kind}/{level}"] for kind in corruptions.STANDARD for level in range(1, 6)]
    assert len(cells) == 75 and scores["corruption"] == pytest.approx(np.mean(cells)) and "mce" not in scores
    assert result.values["corruption/fog/3"].equal(
        (model(a3d.noise.corrupt(images, "fog", 3)).argmax(1) == labels).float()
    )
    classes = model(a3d.noise.perturb(images, "scale").flatten(0, 1)).argmax(1).view(12, -1)
    assert scores["perturbation/scale"] == pytest.approx((classes.diff() != 0).float().mean())
    assert result.forwards.sum() == counted.counts()["forwards"] and result.sources["corruption"].startswith(
        "generated"
    )
    assert json.loads(Path("all/result.json").read_text())["scores"] == scores == a3d.load("all").scores

    other = a3d.evaluate(model, (images, labels), checks="Corruption/Motion-Blur, corruption/*/3", out="part")
    assert other.scores == {name: scores[name] for name in other.scores} and len(other.scores) == 1 + 6 + 17
    assert a3d.load("part").forwards.equal(other.forwards) and "motion_blur" in repr(other)
    with pytest.raises(a3d.InputError, match="ran no attack"):
        _ = other.robust_accuracy
    page = Path("all/report.html").read_text()
    assert all(text in page for text in ("by corruption and severity", "fog/3", "opencv_area", "<svg", "By class"))
    assert main(["compare", "all", "part", "--out", "both"]) == 0
    assert "Squared Hessian norm" in capsys.readouterr().out and "<svg" in Path("both/compare.html").read_text()


def test_the_command_needs_eps_only_for_the_attack(capsys):
    command = ["evaluate", "--model", "sample", "--data", "sample", "--n", "1", "--checks"]
    assert main([*command, "system,jacobian"]) == 0 and "system noise" in capsys.readouterr().out
    for checks, message in [
        ("all", "eps is required"),
        ("coruption", "'corruption'"),
        ("corruption/fogg", "corruption/fog'"),
        ("system/opencv-pil_hamming", "needs files"),
    ]:
        assert main([*command, checks]) == 2 and message in capsys.readouterr().err


def test_a_run_that_fails_goes_on_and_counts_nothing_twice(model, data, monkeypatch):
    monkeypatch.setattr(profile, "SAVE_PERIOD", 0)
    calls, options = [0], {"checks": "corruption/snow,system", "n": 9}

    def mortal(images):
        calls[0] -= 1
        if not calls[0]:
            raise KeyboardInterrupt
        return model(images)

    whole, needed = a3d.evaluate(mortal, data, **options), -calls[0]
    calls[0] = needed - 3
    with pytest.raises(KeyboardInterrupt):
        a3d.evaluate(mortal, data, **options, out="run")
    resumed = a3d.evaluate(mortal, data, **options, out="run")
    assert resumed.scores == whole.scores and resumed.forwards.equal(whole.forwards) and -calls[0] == needed - 12
    with pytest.raises(a3d.InputError, match="differs in: corruption"):
        a3d.evaluate(mortal, data, n=9, checks="corruption/fog,system", out="run")


def test_generated_frost_is_labelled(monkeypatch):
    monkeypatch.setattr(frost, "_PACKAGES", ())
    assert "generated texture" in a3d.evaluate(*convnet(), checks="corruption/frost/1").sources["corruption"]


def test_a_model_that_gives_labels_has_flips_but_no_ranks():
    model, data = convnet()
    checks = "perturbation/rotate,corruption/fog"
    full, labelled = (a3d.evaluate(m, data, checks=checks).scores for m in (model, lambda x: model(x).argmax(1)))
    assert full.pop("top5_distance/rotate") > 0 and labelled == full


def test_the_interval_of_a_mean_of_shares():
    assert around_mean(np.array([1.0] * 7 + [0.0] * 3), shares=True) == pytest.approx(wilson(0.7, 10))
    assert around_mean(np.array([1.0, 3.0]), shares=False) == pytest.approx((2 - 12.7, 2 + 12.7), rel=0.01)
    draws = np.random.default_rng(0).beta(4, 2, size=(400, 50))
    assert 0.92 < np.mean([low < 2 / 3 < high for low, high in (around_mean(row, shares=True) for row in draws)]) < 0.98


def cifar_c(folder, labels):
    """Each image is flat. It keeps its label's level up to severity 2, and the last one keeps it throughout."""
    Path(folder).mkdir()
    levels = np.concatenate([np.where((severity < 3) | (labels == labels[-1]), labels, 99) for severity in range(1, 6)])
    for kind in corruptions.STANDARD:
        np.save(
            f"{folder}/{kind}.npy",
            np.broadcast_to(levels[:, None, None, None], (len(levels), 32, 32, 3)).astype(np.uint8),
        )
    np.save(f"{folder}/labels.npy", np.tile(labels, 5).astype(np.uint8))
    return np.broadcast_to(labels[:, None, None, None], (len(labels), 32, 32, 3)).astype(np.uint8), labels


def test_the_released_cifar_layout():
    images, labels = cifar_c("CIFAR-10-C", np.array([3, 1, 4, 5]))
    options = {"checks": "corruption", "corruption_folder": "CIFAR-10-C"}
    result = a3d.evaluate(Watched(), (images, labels), **options, out="run")
    assert [result.scores[f"corruption/snow/{level}"] for level in range(1, 6)] == [1, 1, 0.25, 0.25, 0.25]
    assert result.sources == {"corruption": "released: CIFAR-10-C"} and "corruption/spatter" not in result.scores
    assert a3d.evaluate(Watched(), (images, labels), **options, n=3).scores["corruption"] == pytest.approx(0.4)
    with pytest.raises(a3d.InputError, match="in its own order"):
        a3d.evaluate(Watched(), (images, labels[::-1]), **options)
    Path("CIFAR-10-C/fog.npy").unlink()
    with pytest.raises(a3d.InputError, match="lacks fog"):
        a3d.evaluate(Watched(), (images, labels), **options)


def test_the_released_imagenet_layout_is_not_resized_and_gives_mce():
    photographs("val")
    for kind in corruptions.STANDARD:
        for severity in range(1, 6):
            for level in (0, 1):
                (folder := Path("ImageNet-C/blur", kind, str(severity), str(level))).mkdir(parents=True)
                array = np.full((128, 128, 3), level + 9 * (severity == 5), np.uint8)
                array[::2, ::2, 1] = 255
                Image.fromarray(array).save(folder / f"val_{level}.JPEG", "PNG")
    options = {"checks": "corruption", "corruption_folder": "ImageNet-C/blur"}
    scores = a3d.evaluate(model := Watched(1000), "val", size=128, **options).scores
    assert model.saw(array) and scores["corruption"] == pytest.approx(0.8)
    assert scores["mce"] == pytest.approx(np.mean([0.2 / error for error in corruptions.ALEXNET.values()]))
    with pytest.raises(a3d.InputError, match="set size"):
        a3d.evaluate(model, "val", size=100, **options)
    for leak in ("ImageNet-C", "ImageNet-C/blur", "ImageNet-C/blur/fog", "ImageNet-C/blur/fog/3"):
        with pytest.raises(a3d.InputError, match="leak"):
            a3d.search_architecture(leak, objective="clean")


def test_released_sequences_in_both_layouts():
    av, levels = pytest.importorskip("av"), np.array([0, 0, 200, 200, 200], np.uint8)
    film = np.broadcast_to(levels[:, None, None, None], (5, 32, 32, 3))

    def model(x):
        return x.mean((2, 3))[:, :2] * torch.tensor([1, -1]) + torch.tensor([0, 1])

    photographs("val", size=(32, 32))
    for kind in sequences.STANDARD:
        Path("cifar").mkdir(exist_ok=True)
        np.save(f"cifar/{kind}.npy", np.stack([film, film]))
        for level in (0, 1):
            Path("imagenet", kind, str(level)).mkdir(parents=True)
            with av.open(f"imagenet/{kind}/{level}/val_{level}.mp4", "w") as container:
                stream = container.add_stream("mpeg4", 30, width=32, height=32)
                for frame in [*(av.VideoFrame.from_ndarray(frame.copy(), format="rgb24") for frame in film), None]:
                    container.mux(stream.encode(frame))
    for folder in ("cifar", "imagenet"):
        scores = a3d.evaluate(model, "val", checks="perturbation", perturbation_folder=folder).scores
        assert (scores["perturbation/shot_noise"], scores["perturbation/tilt"]) == (0.75, 0.25)
        assert scores["perturbation"] == pytest.approx(0.35)


def test_round_trips_are_the_libraries_own_and_each_changes_the_pixels():
    cv2, images = pytest.importorskip("cv2"), np.random.randint(256, size=(2, 32, 32, 3), dtype=np.uint8)
    result = a3d.evaluate(model := Watched(), (images, [0, 1]), checks="system")
    assert len(result.profile.changes) == 11 and len(set(result.profile.changes.values()) - {0}) == 11
    assert model.saw(
        cv2.resize(
            cv2.resize(images[1], (28, 28), interpolation=cv2.INTER_AREA), (32, 32), interpolation=cv2.INTER_AREA
        )
    )
    assert model.saw(Image.fromarray(images[0]).resize((28, 28), Image.HAMMING).resize((32, 32), Image.HAMMING))


def test_a_variant_that_changes_nothing_stays_out_of_the_mean():
    model, data = convnet(n=40)
    result = a3d.evaluate(model, data, checks="system", round_trip=16)
    noisy = [result.scores[name] for name, change in result.profile.changes.items() if change]
    assert len(noisy) == 7 and result.scores["system"] == pytest.approx(np.mean(noisy)) and result.scores["system"] < 1


def test_photographs_go_through_the_real_decoders_and_resizers():
    cv2, av = pytest.importorskip("cv2"), pytest.importorskip("av")
    path = photographs("val")[0]
    result = a3d.evaluate(model := Watched(), "val", checks="system", size=56)
    assert len(result.profile.changes) == 33 and "system/opencv-pil_hamming" in result.scores
    array = cv2.imread(str(path))[..., ::-1]
    assert model.saw(Image.fromarray(array).resize((64, 64), Image.HAMMING).crop((4, 4, 60, 60)))
    with av.open(str(path)) as container:
        array = next(container.decode(video=0)).to_ndarray(format="rgb24")
    assert model.saw(cv2.resize(array, (64, 64), interpolation=cv2.INTER_CUBIC)[4:60, 4:60])


def test_every_decoder_turns_a_photograph_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.linear_gradient("L").resize((40, 24)).convert("RGB").save("turned.jpg", exif=exif)
    first, *others = (np.asarray(decode(Path("turned.jpg")), int) for decode in system.DECODERS.values())
    assert first.shape == (40, 24, 3) and all(np.abs(other - first).max() < 5 for other in others)


def test_a_missing_library_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(a3d.InputError, match="pip install opencv-python-headless"):
        a3d.evaluate(*convnet(), checks="system")
    assert len(a3d.evaluate(*convnet(), checks="system/pil_*").scores) == 7
