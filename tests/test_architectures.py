"""Cells, baselines and the supernet, against published counts and plain implementations."""

from pathlib import Path

import plain_darts
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import a3d
from a3d.models import sources
from a3d.models.blueprint import Blueprint
from a3d.models.depthwise import Depthwise
from a3d.models.genotype import PUBLISHED, Genotype
from a3d.nas.space import CellSpace, price_list
from a3d.nas.supernet import FAN_IN, MIX, Supernet, derive, path
from a3d.training.trainer import Auxiliary

COUNTS = {
    "darts-v1": (3_169_414, 3_221_344, 232_890, 4_510_432),
    "darts-v2": (3_349_342, 3_401_272, 246_106, 4_718_752),
    "pc-darts": (3_634_678, 3_686_608, 335_738, 5_270_560),
    "pc-darts-imagenet": (3_721_510, 3_773_440, 327_546, 5_342_464),
    "advrush": (4_158_046, 4_209_976, 339_738, 5_772_928),
    "racl": (3_571_174, 3_623_104, 320_314, 5_162_848),
    "p-darts": (3_433_798, 3_485_728, 292_026, 4_944_352),
    "sdarts-rs": (3_606_166, 3_658_096, 301_114, 5_120_320),
    "sdarts-adv": (3_344_806, 3_396_736, 270_906, 4_768_864),
    "max_pool_3x3": (1_370_134, 1_422_064, 100_730, 2_427_232),
    "skip_connect": (1_580_950, 1_632_880, 143_226, 2_800_480),
    "sep_conv_5x5": (5_144_086, 5_196_016, 492_922, 6_966_112),
}


def size(model):
    return sum(weight.numel() for weight in model.parameters())


def blueprint(architecture, channels=16, layers=8, classes=10, stem="cifar", colours=3):
    moments = {"mean": (0.0,) * colours, "std": (1.0,) * colours}
    return Blueprint(architecture=architecture, channels=channels, layers=layers, classes=classes, stem=stem, **moments)


@pytest.mark.parametrize("name", COUNTS)
def test_networks_have_the_published_sizes(name):
    edges = [(name, 0), (name, 1)] * 4
    genotype = PUBLISHED.get(name) or Genotype(normal=edges, reduce=edges)
    shapes = [(36, 20), (36, 20, 100), (16, 8), (48, 14, 1000, "imagenet")]
    assert tuple(size(blueprint(genotype, *shape).build()) for shape in shapes) == COUNTS[name]


@pytest.mark.parametrize(
    ("arguments", "count"), [((16, 8), 1_930_618), ((8, 5), 394_210), ((4, 3), 72_854), ((16, 8, "cifar", 4), 299_578)]
)
def test_the_supernet_has_the_size_of_darts(arguments, count):
    assert size(Supernet(3, 10, *arguments)) == count


def test_the_auxiliary_heads_have_the_published_sizes():
    assert size(Auxiliary(blueprint(PUBLISHED["darts-v2"], 36, 20).build())) == 476_426
    assert size(Auxiliary(blueprint(PUBLISHED["darts-v2"], 48, 14, 1000, "imagenet").build())) == 1_260_776


@pytest.mark.parametrize(
    ("name", "cifar", "imagenet"),
    [
        ("resnet18", 11_173_962, 11_689_512),
        ("mobilenet-v2", 2_236_682, 3_504_872),
        ("densenet121", 6_956_426, 7_978_856),
    ],
)
def test_the_baselines_have_their_usual_sizes(name, cifar, imagenet):
    with torch.device("meta"):
        assert size(blueprint(name).build()) == cifar
        assert size(blueprint(name, classes=1000, stem="imagenet").build()) == imagenet
        assert size(blueprint("wrn-28-10").build()) == 36_479_194
    assert blueprint(name, classes=3, colours=1).build()(torch.rand(2, 1, 9, 12)).shape == (2, 3)


@pytest.mark.parametrize("shape", [(1, 7, 9), (3, 10, 6)])
@pytest.mark.parametrize(("layers", "stem"), [(1, "cifar"), (2, "imagenet"), (4, "cifar")])
def test_any_image_size_fits(shape, layers, stem):
    images = torch.rand(2, *shape)
    for architecture in (PUBLISHED["advrush"], "wrn-10-1"):
        assert blueprint(architecture, 2, layers, 3, stem, shape[0]).build()(images).shape == (2, 3)
    assert Supernet(shape[0], 3, 4, layers, stem, 4)(images, torch.rand(MIX)).shape == (2, 3)


@pytest.mark.parametrize("geometry", [(size, stride, gap) for size in (3, 5) for stride in (1, 2) for gap in (1, 2)])
def test_depthwise_derivatives_are_right_at_odd_sizes(geometry):
    layer = Depthwise(2, *geometry).double()
    given = torch.rand(2, 2, 5, 4).double().requires_grad_(), layer.weight
    assert torch.autograd.gradcheck(layer.convolve, given, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer.convolve, given, fast_mode=True)


def derivatives(model, images, *context):
    """The outputs, their gradients, and the gradients of a penalty on the images' gradient."""
    leaves = [images, *model.parameters(), *(tensor for tensor in context[:1] if tensor.requires_grad)]
    scores = model(images, *context)
    loss = F.cross_entropy(scores, torch.arange(len(images)))
    first = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    return [scores, *first, *torch.autograd.grad(first[0].square().sum(), leaves, materialize_grads=True)]


def assert_same(fast, plain, *context, plain_context=None):
    for ours, theirs in zip(fast.double().parameters(), plain.double().parameters(), strict=True):
        theirs.data = ours.data.clone()
    images = torch.rand(3, 3, 8, 8).double().requires_grad_()
    for training in (True, False):  # The first pass also leaves the statistics that the second uses.
        found = derivatives(fast.train(training), images, *context)
        expected = derivatives(plain.train(training), images, *(plain_context or context))
        assert all(torch.allclose(a, b, rtol=1e-6, atol=1e-8) for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("together", [0, 2**20])
def test_the_fast_supernet_is_the_plain_one_in_outputs_and_two_derivatives(together, monkeypatch):
    monkeypatch.setattr("a3d.nas.supernet._SIDE_BY_SIDE", together)
    assert_same(Supernet(3, 10, 2, 3), plain_darts.Network(2, 3), torch.randn(MIX).double().softmax(2).requires_grad_())


def test_so_is_pc_darts_and_so_is_a_single_path():
    mix = torch.randn(MIX).double().softmax(2)
    edges = torch.cat([torch.randn(2, count).double().softmax(1) for count in FAN_IN], 1)
    fast, plain = Supernet(3, 10, 4, 3, parts=4), plain_darts.Network(4, 3, parts=4)
    assert_same(fast, plain, mix * edges[..., None], plain_context=(mix, edges))
    mix = path(PUBLISHED["darts-v1"]).double()
    assert_same(fast := Supernet(3, 10, 2, 3), plain_darts.Network(2, 3), mix, True, plain_context=(mix,))
    fast(torch.rand(2, 3, 8, 8).double(), mix, True).sum().backward()
    assert fast.cells[0].edges[0][4][1].weight.grad is None


def test_so_is_the_final_network():
    assert_same(blueprint(PUBLISHED["p-darts"], 2, 3).build(), plain_darts.Network(2, 3, genotype=PUBLISHED["p-darts"]))


def test_the_genotype_ignores_none_and_keeps_the_strongest_edges():
    mix = path(PUBLISHED["pc-darts-imagenet"]) * torch.linspace(2, 1, MIX[1])[:, None]
    mix[..., 0] = 9
    for (_, found), (_, edges) in zip(derive(mix), PUBLISHED["pc-darts-imagenet"], strict=True):
        assert list(found) == [edge for at in range(0, 8, 2) for edge in sorted(edges[at : at + 2], key=lambda e: e[1])]


def test_a_genotype_is_checked():
    edges = PUBLISHED["darts-v2"].normal
    with pytest.raises(a3d.InputError, match="not 3"):
        Genotype(normal=[("skip_connect", 3), *edges[1:]], reduce=edges)
    with pytest.raises(a3d.InputError, match="sep_conv_3x3"):
        Genotype(normal=[("sep_conv_3", 0), *edges[1:]], reduce=edges)


def test_dartss_notation_is_parsed_and_never_run():
    first, second = PUBLISHED["racl"], PUBLISHED["darts-v1"]
    logged = first.to_darts().replace("[2, 3, 4, 5]", "range(2, 6)")
    assert Genotype.from_darts(f"10:01 genotype = {logged}\n") == first == sources.architecture(logged)
    spread = second.to_darts().replace("), ", "),  # a note (\n")
    Path("genotypes.py").write_text(f"open('ran', 'w')\nA = {logged}\nB = {spread}\n")
    assert sources.architecture("genotypes.py:B") == second and first.to_dot().count("->") == 16
    for text, message in [
        ("genotypes.py", "from: A, B"),
        (logged.replace("range(2, 6)", "open('ran', 'w')"), "Cannot read the genotype"),
        (logged.replace("range(2, 6)", "[4, 5]"), "nodes 2 to 5"),
    ]:
        with pytest.raises(a3d.InputError, match=message):
            sources.architecture(text)
    assert not Path("ran").exists()


@pytest.mark.parametrize("stem", ["cifar", "imagenet"])
def test_every_genome_decodes_within_the_limit_at_its_true_size(stem):
    plan = blueprint(PUBLISHED["darts-v2"], 4, 4, stem=stem)
    prices = price_list(plan, torch.rand(1, 3, 16, 16), timed=False)
    space = CellSpace(prices, {"max_parameters": int(prices["base"][0]) + 1500, "max_latency": None})
    for _ in range(10):
        genotype = space.decode([int(torch.randint(count, ())) for count in space.sizes])
        network = plan.model_copy(update={"architecture": genotype}).build()
        assert (
            isinstance(network, nn.Module)
            and size(network) == space.price(genotype)[0] <= space.limits["max_parameters"]
        )
