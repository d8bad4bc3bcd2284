"""Corruptions and sequences, against imagecorruptions-imaug, OpenCV, SciPy and plain loops."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, stats

import a3d
from a3d.core import seeding
from a3d.noise import blur, corruptions, filters, frost, sequences, spatter
from a3d.noise.corruptions import CORRUPTIONS, SEVERITIES, corrupted

DETERMINISTIC = ["defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression"]
DETERMINISTIC += ["gaussian_blur", "saturate"]


def picture(height, width=None, count=1):
    """Coloured patches and fine grain, with some black, white and grey pixels."""
    draw = torch.Generator().manual_seed(0)
    coarse = torch.nn.functional.interpolate(torch.rand(count, 3, 9, 9, generator=draw), (height, width or height))
    pixels = (300 * coarse - 20 + 12 * torch.randn(coarse.shape, generator=draw)).clamp(0, 255).byte()
    pixels[..., :2, :3] = torch.tensor([0, 128, 255])
    return pixels


def hwc(pixels):
    return pixels.permute(0, 2, 3, 1).contiguous().numpy()


def keys(count):
    return seeding.keys(0, torch.arange(count))


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("imagecorruptions", reason="see .ci/run for how to install this oracle")


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_deterministic_corruptions_are_the_peers_within_rounding(peer, name):
    pixels = picture(224)
    for severity in SEVERITIES:
        theirs = peer.corrupt(hwc(pixels)[0], severity, name)
        assert np.abs(hwc(a3d.noise.corrupt(pixels, name, severity))[0] - theirs.astype(int)).max() <= 1


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", sorted(CORRUPTIONS.keys() - {*DETERMINISTIC, "frost", "elastic_transform"}))
def test_random_corruptions_are_the_peers_in_distribution(peer, name):
    def features(arrays):
        change = arrays.astype(float) - hwc(pixels)
        parts = change, np.abs(change), change**2, np.abs(np.diff(change, axis=1)), np.abs(np.diff(change, axis=2))
        return np.stack([part.mean((1, 2, 3)) for part in parts])

    pixels = picture(128).expand(10, -1, -1, -1)
    np.random.seed(0)
    for severity in SEVERITIES:
        seeds = [{"seed": at} if name in ("impulse_noise", "glass_blur") else {} for at in range(10)]
        theirs = features(np.stack([peer.corrupt(hwc(pixels)[0], severity, name, **seed) for seed in seeds]))
        ours = features(hwc(a3d.noise.corrupt(pixels, name, severity)))
        error = np.sqrt((ours.var(1) + theirs.var(1)) / 9)
        assert (np.abs(ours.mean(1) - theirs.mean(1)) < 4 * error + 0.02 * np.abs(theirs.mean(1)) + 0.4).all()


def test_given_the_same_draws_the_streak_and_the_spatter_are_the_peers(peer, monkeypatch):
    pixels = picture(224)
    for degrees in (-44.0, 17.0, -101.0):
        ours = filters.streaked(pixels.float(), 15, 8, torch.tensor([degrees]))
        assert np.abs(hwc(ours)[0] - peer.corruptions._motion_blur(hwc(pixels)[0], 15, 8, degrees)).max() < 0.01
    for severity in SEVERITIES:
        field = seeding.normal(corruptions.salted(keys(1), f"spatter/{severity}"), (224, 224))[0].double().numpy()
        monkeypatch.setattr(np.random, "normal", lambda size, loc, scale, field=field: loc + scale * field)
        theirs = peer.corrupt(hwc(pixels)[0], severity, "spatter").astype(int)
        gap = np.abs(hwc(corrupted(pixels, keys(1), "spatter", severity))[0] - theirs).mean()
        assert gap < 0.06 * np.abs(theirs - hwc(pixels)[0]).mean() + 0.05


def test_the_edges_of_drops_are_opencvs():
    cv2 = pytest.importorskip("cv2")
    levels = (filters.gaussian(torch.randn(3, 1, 40, 50), 1.5) * 150 + 128).clamp(0, 255).short()
    theirs = np.stack([cv2.Canny(plane[0].byte().numpy(), 50, 150) for plane in levels]) > 0
    edges = spatter._canny(levels, 50, 150)
    assert (edges[:, 0].numpy() != theirs).mean() < 0.002 < theirs.mean()
    edges[..., 12:] = 0
    distances = ndimage.distance_transform_edt(1 - edges[0, 0].numpy()).clip(max=20)
    assert np.allclose(spatter._distances(edges)[0, 0], distances)


@pytest.mark.parametrize("reach", [1, 2, 4])
def test_glass_equals_the_sequential_scan(reach):
    height, width, span = 20, 23, 2 * reach
    draws = (seeding.uniform(keys(1), (height - span, width - span))[0] * span**2).long()
    sources = np.arange(height * width).reshape(height, width)
    for row in range(height - reach, reach, -1):
        for column in range(width - reach, reach, -1):
            down, across = divmod(int(draws[row - reach - 1, column - reach - 1]), span)
            sources[row, column] = sources[row + down - reach, column + across - reach]
    assert blur._scanned(keys(1), torch.Size([height, width]), reach).flatten().tolist() == sources.ravel().tolist()


@pytest.mark.parametrize(("side", "constants"), [(32, (2.56, 1.92, 1.92)), (224, (488, 170.8, 24.4))])
def test_the_elastic_warp_is_opencvs_affine_map_and_scipys_field(side, constants):
    cv2 = pytest.importorskip("cv2")
    (strength, width, jitter), images = constants, filters.gaussian(picture(side) / 255, 1)
    before = np.float32([[1, 1], [1, -1], [-1, -1]]) * (side // 3) + side // 2
    after = before + jitter * (2 * seeding.uniform(keys(1), (3, 2))[0].numpy() - 1)
    matrix = cv2.getAffineTransform(before, after)
    warped = cv2.warpAffine(hwc(images)[0], matrix, (side, side), borderMode=cv2.BORDER_REFLECT_101)
    noise = 2 * seeding.uniform(seeding.fold(keys(1), 1), (2, side, side))[0].numpy() - 1
    dx, dy = (strength * ndimage.gaussian_filter(plane, width, mode="reflect", truncate=3) for plane in noise)
    at = np.mgrid[:side, :side] + np.stack([dy, dx])
    expected = np.stack([ndimage.map_coordinates(warped[..., c], at, order=1, mode="reflect") for c in range(3)])
    assert np.abs(blur.elastic_transform(images, keys(1), *constants)[0].numpy() - expected).max() < 0.01


def test_small_images_get_the_constants_of_cifar():
    grey = torch.full((40, 3, 32, 32), 128, dtype=torch.uint8)
    for severity, deviation, photons in zip(
        SEVERITIES, [0.04, 0.06, 0.08, 0.09, 0.1], [500, 250, 100, 75, 50], strict=True
    ):
        assert (a3d.noise.corrupt(grey, "gaussian_noise", severity) / 255).std() == pytest.approx(deviation, rel=0.02)
        counts = a3d.noise.corrupt(grey, "shot_noise", severity).double() * photons / 255
        assert counts.var() == pytest.approx(stats.poisson(photons * 128 / 255).var(), rel=0.05)
    box = Image.Resampling.BOX
    for severity, side in zip(SEVERITIES, [30, 28, 27, 24, 20], strict=True):
        expected = [
            Image.fromarray(array).resize((side, side), box).resize((32, 32), box) for array in hwc(picture(32, 32, 3))
        ]
        assert np.array_equal(hwc(a3d.noise.corrupt(picture(32, 32, 3), "pixelate", severity)), np.stack(expected))


@pytest.mark.parametrize(
    ("side", "rule"), [(28, (32, 1)), (64, (32, 2)), (127, (32, 3)), (128, (224, 1)), (512, (224, 2))]
)
def test_the_rule_for_other_sizes(side, rule):
    assert corruptions.calibration((3, side, 2 * side)) == rule
    assert corruptions.constants((0.4, 7), (6, 7), (0,), (3, side, side)) == [{32: 0.4, 224: 6}[rule[0]] * rule[1], 7]


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (3, 70, 91), (3, 3, 4)])
def test_an_images_noise_is_its_own_at_any_shape(shape):
    pixels = picture(*shape[1:], count=5)[:, : shape[0]]
    makers = [(corrupted, name, severity) for name in corruptions.available(shape) for severity in (3, 5)]
    makers += [(lambda *given: next(sequences.frames(*given, [9])), name) for name in sequences.PERTURBATIONS]
    for make, *which in makers:
        together, alone = make(pixels, keys(5), *which), make(pixels[3:4], keys(5)[3:4], *which)
        assert together.shape == pixels.shape and together.dtype == torch.uint8
        assert (together[3].int() - alone[0]).abs().max() <= 1, which
        assert shape[1] < 28 or not together.equal(pixels), which


def test_seeds_differ_and_floats_come_back_as_floats():
    pixels = picture(32, count=2)
    assert not a3d.noise.corrupt(pixels, "fog", 3, seed=1).equal(a3d.noise.corrupt(pixels, "fog", 3))
    assert a3d.noise.corrupt(pixels / 255, "Gaussian-Noise", 3).equal(
        a3d.noise.corrupt(pixels, "gaussian_noise", 3) / 255
    )
    for arguments, message in [
        ((pixels, "fogg", 1), "fog"),
        ((pixels, "fog", 0), "1 to 5"),
        ((pixels[:, :2], "fog", 1), "RGB"),
    ]:
        with pytest.raises(a3d.InputError, match=message):
            a3d.noise.corrupt(*arguments)


def test_frost_is_a_crop_of_the_first_five_photographs(tmp_path):
    for number in range(1, 7):
        Image.new("RGB", (300, 200), (20 * number, 0, 100)).save(tmp_path / f"frost{number}.png")
    grey = torch.full((60, 3, 32, 32), 100, dtype=torch.uint8)
    frosted = corrupted(grey, keys(60), "frost", 3, frost.photographs(tmp_path))
    assert [frosted[:, channel].unique().tolist() for channel in range(3)] == [[98, 106, 114, 122, 130], [90], [130]]
    with pytest.raises(a3d.InputError, match="frost1 to frost5"):
        frost.photographs(tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("second", "flip", "distance"),
    [("0123456789", 0, 0), ("1023456789", 1, 2), ("5678901234", 1, 15), ("4321056789", 1, 12), ("0123546789", 0, 1)],
)
def test_the_worked_values_of_the_sequence_metrics(second, flip, distance):
    scores = -torch.tensor([[list(range(10)), [int(digit) for digit in second]]]).argsort(2)
    assert [float(value) for value in sequences.instability(sequences.leaders(scores), "rotate")] == [flip, distance]


def test_noise_is_compared_with_the_first_frame_and_ties_go_to_the_lower_class():
    ranked = sequences.leaders(torch.eye(10)[[0, 1, 1, 1, 1]][None])
    assert ranked[0, 1].tolist() == [1, 0, 2, 3, 4]
    assert [float(sequences.instability(ranked, name)[0]) for name in ("shot_noise", "tilt")] == [1, 0.25]


def test_sequences_move_as_the_benchmarks_do():
    cv2 = pytest.importorskip("cv2")
    pixels = filters.gaussian(picture(32).float(), 1).byte()
    film = {name: a3d.noise.perturb(pixels, name)[0] for name in sequences.STANDARD}
    assert {name: len(frames) for name, frames in film.items() if len(frames) != 31} == {
        "motion_blur": 21,
        "translate": 16,
    }
    for name, still in {
        "gaussian_noise": 0,
        "zoom_blur": 0,
        "brightness": 15,
        "translate": 7,
        "rotate": 15,
        "scale": 15,
    }.items():
        assert film[name][still].equal(pixels[0]), name
    assert film["translate"][10, ..., 3:].equal(pixels[0, ..., :-3]) and not film["translate"][10, ..., :3].any()
    for name, degrees, scale in [("rotate", 15, 1), ("scale", 0, 0.7)]:
        expected = cv2.warpAffine(hwc(pixels)[0], cv2.getRotationMatrix2D((15.5, 15.5), degrees, scale), (32, 32))
        assert np.abs(hwc(film[name][:1])[0] - expected.astype(int)).mean() < 0.5
    assert [len(a3d.noise.perturb(picture(128), name)[0]) for name in ("motion_blur", "translate")] == [31, 41]
