"""Folders of classes and CSV manifests as data."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

import a3d
from a3d.cli.parser import settings
from a3d.data import sources, spool
from a3d.data.reading import Reading


def save(path, size=(8, 8), picture=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (picture or Image.fromarray(np.random.randint(256, size=(*size, 3), dtype=np.uint8))).save(path, **options)


def test_mixed_sizes_get_torchvisions_pixels_and_labels():
    for name, size in {"dog/a.JPG": (300, 451), "cat/b.png": (333, 260), "cat/deep/c.webp": (90, 70)}.items():
        save(f"pets/{name}", size)
    steps = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()])
    pixels, labels = zip(*datasets.ImageFolder("pets", steps), strict=True)
    for stray in ("cat/Thumbs.db", "cat/._b.png", ".ipynb_checkpoints/a.png", "notes.txt"):
        Path("pets", stray).parent.mkdir(exist_ok=True)
        Path("pets", stray).write_text("stray")
    images = sources.load("pets", "test")
    assert images.pixels.equal(torch.stack(pixels)) and images.labels.tolist() == list(labels)
    assert sources.load("pets", "test", Reading(32))[1:].floats().shape == (2, 3, 32, 32)


def test_every_mode_gives_the_same_grey():
    for number, mode in enumerate(["RGB", "L", "P", "RGBA", "LA", "CMYK"]):
        save(f"modes/a/{number}.tiff", picture=Image.new("L", (8, 8), 102).convert(mode))
    save("modes/a/deep.png", picture=Image.fromarray(np.full((8, 8), 102 * 257, np.uint16)))
    pixels = sources.load("modes", "test").pixels
    assert pixels.shape == (7, 3, 8, 8) and pixels.unique().tolist() == [102]


@pytest.mark.parametrize(
    ("names", "labels"),
    [(["n01443537", "n15075141"], [1, 999]), (["10", "2"], [10, 2]), (["b", "a", "c"], [0, 1, 2])],
)
def test_folder_names_become_classes(names, labels):
    for name in names:
        save(f"data/val/{name}/image.png")
    save("data/train/0/image.png")
    assert sources.load("data", "test").labels.tolist() == labels and len(sources.load("data", "train")) == 1


def test_splits_number_their_classes_alike():
    for name in ("train/ant", "train/bee", "train/cat", "test/ant", "test/cat"):
        save(f"data/{name}/image.png")
    assert sources.load("data", "test").labels.tolist() == sources.load("data/test", "test").labels.tolist() == [0, 2]
    save("imagenet/val/n01443537/image.png")
    assert sources.load("imagenet", "test").labels.tolist() == [1]
    Path("data/test/annotations").mkdir()
    with pytest.raises(a3d.InputError, match="annotations holds no images"):
        sources.load("data", "test")


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nin/a.png,3\nin/b c.png,0\n",
        "path,label\nin/a.png,3.00E+00\nin/b c.png,0.00E+00\n",
        "\ufeffLabel;Note; PATH\r\n3,0;x;in\\a.png\r\n;;\r\n0;y;in\\b c.png\r\n\r\n",
        'Our test set\n\npath\tlabel\n"in/a.png"\t3.0\nin/b c.png \t0',
    ],
)
def test_a_manifest_as_spreadsheets_save_it(text):
    save("set/in/a.png")
    save("set/in/b c.png")
    Path("set/labels.csv").write_bytes(text.encode())
    images = sources.load("set/labels.csv", "test")
    assert images.labels.tolist() == [3, 0] and np.array_equal(
        images.pixels[0].permute(1, 2, 0), Image.open("set/in/a.png")
    )


def test_an_accent_may_be_written_apart():
    save("set/\u00e9.png")
    Path("set/labels.csv").write_text("path,label\ne\u0301.png,3", "utf-8")
    assert sources.load("set/labels.csv", "test").labels.tolist() == [3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png,3", "no header"),
        (b"path,label\na.png,", "Line 2"),
        (b"path,label\na.png,1\nb.png,1", "b.png"),
        (b"path,label\na.png,1\na.png,0\na.png,N/A", "'N/A'"),
        (b"path,label\na.png,1\nlabels.csv,1", "Cannot read the image labels.csv"),
        ("path,label\na.png,1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_manifest_names_the_cause(content, message):
    save("a.png")
    Path("labels.csv").write_bytes(content)
    with pytest.raises(a3d.InputError, match=message):
        sources.load("labels.csv", "test")


def test_files_give_the_result_of_their_arrays_and_a_changed_file_is_noticed(model, data):
    for at, image in enumerate(data[0][:6]):
        save(f"{at}.png", picture=Image.fromarray((255 * image[0]).round().byte().numpy()))
    Path("all.csv").write_text("path,label\n" + "".join(f"{at}.png,{data[1][at]}\n" for at in range(6)))
    options = {"eps": 0.1, "attack": "pgd"}
    assert a3d.evaluate(model, "all.csv", **options, out="run").examples.equal(
        a3d.evaluate(model, data, n=6, **options).examples
    )
    save("5.png", picture=Image.new("L", (28, 28)))
    with pytest.raises(a3d.InputError, match="data"):
        a3d.evaluate(model, "all.csv", **options, out="run")


class Lazy(torch.utils.data.Dataset):
    """Sorted by class, with a random transform."""

    def __init__(self):
        self.read = 0

    def __len__(self):
        return 10**6

    def __getitem__(self, at):
        self.read += 1
        return torch.rand(1, 4, 4), at // 10**5


@pytest.mark.parametrize("wrap", [lambda items: items, lambda items: torch.utils.data.DataLoader(items, 8)])
def test_a_few_of_a_large_sorted_data_set_are_read_once_from_all_classes(wrap, monkeypatch):
    monkeypatch.setattr(spool, "KEPT", 0)
    images = sources.load(wrap(items := Lazy()), "test", Reading(n=60))
    assert items.read < 200 and len(images.labels.unique()) == 10 and images.labels.equal(images.ids // 10**5)
    assert isinstance(images.store, spool.Spool) and images[:9].pixels.equal(images.pixels[:9])


def test_data_that_is_sorted_twice_over_still_gives_all_classes():
    labels = torch.arange(10).repeat_interleave(50).repeat(2)
    assert len(sources.load((torch.rand(1000, 2, 2), labels), "test").first(50, 0).labels.unique()) == 10


@pytest.mark.parametrize("store", [np.savez, np.savez_compressed])
def test_a_large_archive_is_streamed_to_the_same_images(store, monkeypatch):
    store("many.npz", images=np.random.randint(256, size=(90, 5, 4, 3), dtype=np.uint8), labels=np.arange(90) // 9)
    expected = sources.load("many.npz", "test").first(30, 1)
    for module in (spool, sources):
        monkeypatch.setattr(module, "KEPT", 0)
    monkeypatch.setattr("a3d.core.rows.fitting", lambda shape: 7)
    images = sources.load("many.npz", "test", Reading(n=30, seed=1))
    assert images.pixels.equal(expected.pixels) and images.fingerprint() == expected.fingerprint()


def test_a_data_set_of_pictures_and_the_hubs_parquet_give_the_folders_images():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    for at, size in enumerate([(30, 45), (33, 26), (90, 70), (9, 9)]):
        save(f"pets/{'cat' if at < 2 else 'dog'}/{at}.jpg", size)
    expected, folder = sources.load("pets", "test", Reading(16)), datasets.ImageFolder("pets")
    rows = [
        {"image": {"bytes": Path(path).read_bytes(), "path": None}, "label": label} for path, label in folder.samples
    ]
    about = {"huggingface": '{"info": {"features": {"label": {"names": ["cat", "dog"]}}}}'}
    Path("hub/data").mkdir(parents=True)
    secret = [rows[0] | {"label": -1}]
    for name, some in {
        "validation-0": rows[:3],
        "validation-1": rows[3:],
        "train-0": rows[:1],
        "test-0": secret,
    }.items():
        parquet.write_table(pyarrow.Table.from_pylist(some, metadata=about), f"hub/data/{name}.parquet", 2)
    for source in (folder, "hub"):
        images = sources.load(source, "test", Reading(16))
        assert images.pixels.equal(expected.pixels) and images.labels.equal(expected.labels)
        assert images.names == {0: "cat", 1: "dog"}
    assert sources.load("hub", "test", Reading(16, n=3)).pixels.equal(expected.first(3, 0).pixels)
    scratch = images.store.paths[0].parent
    del images
    assert not scratch.exists()


def test_classes_names_the_models_order(model):
    save("set/bag/a.png", picture=Image.new("L", (28, 28)))
    save("set/Ankle_boot/a.png", picture=Image.new("L", (28, 28)))
    Path("classes.txt").write_text("\ufeffshirt\r\nankle boot\r\nBag\r\n\r\n")
    for classes in ("classes.txt", "shirt, ankle boot, bag"):
        assert a3d.evaluate(model, "set", eps=0, classes=classes).labels.tolist() == [1, 2]
    with pytest.raises(a3d.InputError, match="no class called 'bag'"):
        a3d.evaluate(model, "set", eps=0, classes=["ankle boot", "sack"])


def test_input_past_a_limit_is_refused():
    save("vast/a/image.png", picture=Image.new("1", (9000, 9000)))
    save("heavy/a/image.png")
    for name in ("heavy/a/image.png", "attack.json", "config.toml"):
        with Path(name).open("ab") as file:
            file.truncate(300 * 10**6)
    for change in (
        {"data": "vast"},
        {"data": "heavy"},
        {"attack": "attack.json"},
        {"data": (np.zeros((1, 2, 5000)), [0])},
    ):
        with pytest.raises(a3d.InputError, match="limit"):
            a3d.evaluate(**{"model": "sample", "data": "sample", "eps": 0.1} | change)
    with pytest.raises(a3d.InputError, match="limit is 1 MB"):
        settings("evaluate", {"config": Path("config.toml")})


def test_a_windows_path_in_a_config_file_is_not_taken_for_escapes():
    Path("config.toml").write_text('data = "new\\test.csv"')
    with pytest.raises(a3d.InputError, match="single quotes"):
        settings("evaluate", {"config": Path("config.toml")})


def test_a_missing_class_is_a_doubt_and_classes_mends_it(model, data):
    for at, (image, label) in enumerate(zip(*data, strict=True)):
        if label != 8:
            save(f"set/{'abcdefghij'[label]}/{at}.png", picture=transforms.ToPILImage()(image))
    right = (model(data[0]).argmax(1) == data[1])[data[1] != 8]
    Path("names.txt").write_text("\n".join("abcdefghij"))
    for source in (
        "set",
        datasets.ImageFolder("set", transforms.Compose([transforms.Grayscale(), transforms.ToTensor()])),
    ):
        assert "sorted order" in a3d.evaluate(model, source, eps=0).reasons[0]
        result = a3d.evaluate(model, source, eps=0, classes=Path("names.txt"))
        assert result.conclusive and result.clean.sum() == right.sum()


def test_wordnet_folders_are_imagenets_classes_only_to_its_models():
    for name in ("n01440764", "n02102040"):
        save(f"set/{name}/a.png"), save(f"set/{name}/b.png")
    for outputs, labels in ((1000, [0, 0, 217, 217]), (2, [0, 0, 1, 1])):
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, outputs))
        for source in ("set", datasets.ImageFolder("set", transforms.ToTensor())):
            assert a3d.evaluate(model, source, eps=0).labels.tolist() == labels
    assert a3d.train("small-cnn", "set", recipe="standard", epochs=1).model(torch.rand(1, 3, 8, 8)).shape == (1, 2)


def test_odd_names_and_links_are_not_passed_over():
    for name in ("set/__other__/a.png", "set/cat/@2x.png", "more/b.png", "set/__MACOSX/c.png"):
        save(name)
    Path("set/cat/more").symlink_to(Path("more").absolute())
    assert sources.load("set", "test").labels.tolist() == [0, 1, 1]


def test_whole_numbers_of_32_bits_are_levels_or_refused():
    save("set/a/a.tiff", picture=Image.fromarray(np.full((2, 2), 128, np.int32)))
    assert sources.load("set", "test").pixels.unique().tolist() == [128]
    save("set/a/a.tiff", picture=Image.fromarray(np.full((2, 2), -5, np.int32)))
    with pytest.raises(a3d.InputError, match="16 bits"):
        sources.load("set", "test").floats()
