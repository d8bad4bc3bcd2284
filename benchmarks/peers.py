"""What users do today: the peers' own calls, and plain PyTorch where there is no peer.

Each function imports its library itself, so that a process pays only for the one that it uses.
"""

import warnings

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def autoattack(model, images, labels, eps, norm="linf", version="standard", seed=0, batch_size=250):
    from pyautoattack import AutoAttack

    custom = version not in ("standard", "rand")
    given = {"version": "custom", "attacks": version.split(",")} if custom else {"version": version}
    peer = AutoAttack(model, eps=eps, norm=norm.capitalize(), seed=seed, device=images.device, **given)
    if custom:
        peer.apgd.n_restarts = 1
    return peer.run_standard_evaluation(images, labels, batch_size=batch_size)[0]


def square(model, images, labels, eps, budget):
    from pyautoattack.square import SquareAttack

    return SquareAttack(model, n_queries=budget, eps=eps, p_init=0.05, device=images.device).perturb(images, labels)


def spec(name, steps):
    """a3d's attack with the settings of the two functions below."""
    more = {"pgd": ",step_size=0.25", "mi-fgsm": ",step_size=0.25", "cw": ",searches=1,weight=1,rate=0.01"}
    return name if name == "fgsm" else f"{name}:steps={steps}{more.get(name, '')}"


def torchattacks(model, name, norm, eps, steps):
    """A function of images and labels, or None if the library lacks this attack."""
    import torchattacks as peer

    return {
        ("fgsm", "linf"): peer.FGSM(model, eps),
        ("pgd", "linf"): peer.PGD(model, eps, eps / 4, steps),
        ("pgd", "l2"): peer.PGDL2(model, eps, eps / 4, steps),
        ("mi-fgsm", "linf"): peer.MIFGSM(model, eps, eps / 4, steps),
        ("apgd", norm): peer.APGD(model, norm.capitalize(), eps, steps),
        ("cw", "l2"): peer.CW(model, c=1, steps=steps, lr=0.01),
    }.get((name, norm))


def foolbox(model, name, norm, eps, steps):
    """Likewise."""
    from foolbox import PyTorchModel
    from foolbox import attacks as peer

    boxed = PyTorchModel(model, bounds=(0, 1), device=next(model.parameters()).device)
    attack = {
        ("pgd", "linf"): peer.LinfPGD(rel_stepsize=0.25, steps=steps),
        ("pgd", "l2"): peer.L2PGD(rel_stepsize=0.25, steps=steps),
        ("mi-fgsm", "linf"): peer.LinfMomentumIterativeFastGradientMethod(rel_stepsize=0.25, steps=steps),
        ("cw", "l2"): peer.L2CarliniWagnerAttack(binary_search_steps=1, steps=steps, stepsize=0.01, initial_const=1),
        ("ddn", "l2"): peer.DDNAttack(steps=steps),
    }.get((name, norm))
    return attack and (lambda images, labels: attack(boxed, images, labels, epsilons=eps)[1])


NEVERGRAD = {"cauchy": "CauchyOnePlusOne", "gaussian": "OnePlusOne", "diagonal-cma": "DiagonalCMA", "cma": "OldCMA"}
NEVERGRAD |= {"de": "DE", "random": "RandomSearch", "powell": "Powell"}


@torch.no_grad()
def nevergrad(model, image, label, eps, attack, budget):
    """A dfo attack on one image: its last point, and the queries that it took."""
    import nevergrad as ng

    warnings.simplefilter("ignore")
    _, problem, name = attack.split("-", 2)
    shape = (1, image.shape[1], *(min(50, side) for side in image.shape[2:]))
    optimiser = ng.optimizers.registry[NEVERGRAD[name]](torch.Size(shape).numel() * (1 + (problem == "d")), budget)
    point, logits, queries = image, model(image), 0
    while queries < budget and logits.argmax() == label:
        candidate = optimiser.ask()
        values = torch.from_numpy(candidate.value).to(image)
        noise = values.tanh() if problem == "c" else (values[::2] - values[1::2]).sigmoid().bernoulli() * 2 - 1
        point = (image + eps * F.interpolate(noise.view(shape), image.shape[2:])).clamp(0, 1)
        logits, queries = model(point), queries + 1
        optimiser.tell(candidate, -float(F.cross_entropy(logits, label)))
    return point, queries


def pgd(model, images, labels, eps, steps):
    point = (images + eps * (2 * torch.rand_like(images) - 1)).clamp(0, 1)
    for _ in range(steps):
        (slope,) = torch.autograd.grad(F.cross_entropy(model(point.requires_grad_()), labels), point)
        point = (point.detach() + eps / 4 * slope.sign()).clamp(images - eps, images + eps).clamp(0, 1)
    return point


@torch.no_grad()
def tiled_noise(model, images, radii, counts):
    for eps in radii:
        for tiles in counts:
            signs = torch.randn(*images.shape[:2], tiles, tiles, device=images.device).sign()
            model((images + eps * F.interpolate(signs, images.shape[2:])).clamp(0, 1)).argmax(1).cpu()


@torch.no_grad()
def corruptions(model, images):
    """The 19 kinds at five severities."""
    import imagecorruptions
    import numpy as np

    warnings.simplefilter("ignore")
    arrays = (255 * images).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    for name in imagecorruptions.get_corruption_names("all"):
        for severity in range(1, 6):
            batch = np.stack([imagecorruptions.corrupt(array, severity, name) for array in arrays])
            model(torch.from_numpy(batch).to(images.device).permute(0, 3, 1, 2) / 255).argmax(1).cpu()


@torch.no_grad()
def passes(model, images, count):
    """A floor for a check: its passes, without making any noise."""
    for _ in range(count):
        model(images).argmax(1).cpu()


def jacobian(model, images):
    """Sixteen random directions."""
    scores = model(images.requires_grad_())
    for _ in range(16):
        torch.autograd.grad(scores, images, torch.randn_like(scores), retain_graph=True)[0].square().sum().cpu()


@sdpa_kernel(SDPBackend.MATH)
def hessian(model, images, labels):
    """Eight random products."""
    (slope,) = torch.autograd.grad(F.cross_entropy(model(images.requires_grad_()), labels), images, create_graph=True)
    for _ in range(8):
        torch.autograd.grad(slope, images, torch.randn_like(slope), retain_graph=True)[0].square().sum().cpu()


def descend(model, optimiser, images, labels, jacobian=False):
    optimiser.zero_grad()
    scores = model(images.requires_grad_(jacobian))
    loss = F.cross_entropy(scores, labels)
    if jacobian:
        (slope,) = torch.autograd.grad(scores, images, torch.randn_like(scores), create_graph=True)
        loss = loss + 1e-3 * slope.square().sum() / len(images)
    loss.backward()
    if isinstance(optimiser, torch.optim.SGD):
        torch.nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], 5)
    optimiser.step()


def search_step(model, weights, alphas, jacobian=False):
    """First-order DARTS, as a function of two batches."""
    optimisers = torch.optim.Adam(alphas, 3e-4), torch.optim.SGD(weights, 0.025, 0.9, weight_decay=3e-4)

    def step(*batches):
        for optimiser, batch in zip(optimisers, batches, strict=True):
            descend(model, optimiser, *batch, jacobian=jacobian)

    return step


def supernet(channels, layers, device):
    """The arguments of `search_step`."""
    import plain_darts

    model = plain_darts.Network(channels, layers).to(device)
    alpha = torch.zeros(2, 14, 8, device=device, requires_grad=True)
    return lambda images: model(images, alpha.softmax(2)), model.parameters(), [alpha]


def darts_v2(channels, layers, device):
    """The network and its optimiser."""
    import plain_darts

    from a3d.models.genotype import PUBLISHED

    model = plain_darts.Network(channels, layers, genotype=PUBLISHED["darts-v2"]).to(device)
    return model, torch.optim.SGD(model.parameters(), 0.025, 0.9)
