"""The options of the verbs that train weights."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from a3d.core.options import Options
from a3d.core.spec import Count, Name, Positive, Radius, fold_case

Share = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
QUICK_IMAGES = 4000
RETRAINING = ("predictor", "random", "de")
"""The methods that train each candidate by itself."""


class Preset(Options):
    preset: Annotated[Literal["paper", "quick"] | None, Name] = None
    """paper has the settings of Sun et al., and quick suits a laptop. Other options override it."""

    def count(self, available: int) -> int | None:
        """How many images to use, if not all."""
        return self.n or (QUICK_IMAGES if self.preset == "quick" and available > QUICK_IMAGES else None)


class FitOptions(Preset):
    """What the verbs that train weights share."""

    presets: ClassVar[dict[str, dict[str, Any]]]

    eps: Radius | None = None  # type: ignore[assignment]
    """The radius of the attacker's ball, such as 8/255. Only work with an attack needs it."""
    epochs: Count = 50
    """Passes over the data."""
    channels: Annotated[int, Field(ge=2, multiple_of=2)] = 16
    """The width of the first cell."""
    layers: Count = 8
    """The number of cells."""
    stem: Annotated[Literal["cifar", "imagenet"] | None, Name] = None
    """imagenet shrinks the image at once. By default it serves images of 128 pixels and more."""
    batch_size: Annotated[int, Field(ge=2)] = 64
    """Images per step."""
    lr: Positive = 0.025
    """The weights' peak learning rate."""
    weight_decay: Weight = 3e-4
    """Of the weights."""
    steps: Count = 7
    """The steps of PGD, where weights are trained against it."""
    gamma: Weight | None = None
    """The weight of an objective's robust part. By default 1 for attacks, 1e-3 for jacobian and 1e-5 for hessian."""
    noise_share: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The share of each batch that a noise objective replaces."""
    augment: Annotated[Literal["none", "crop", "crop-flip"] | None, Name] = None
    """By default colour images are cropped and flipped, and grey ones are left alone."""
    cutout: Share = 0.0
    """The side of a square that is blanked in each image, as a share of the image's. DARTS uses 0.5."""
    precision: Annotated[Literal["auto", "full"], Name] = "auto"
    """auto uses bfloat16 for larger networks where the hardware has it."""
    dry_run: bool = False
    """With true, only estimate the time and the memory."""

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = cls.presets.get(str(fold_case(given.get("preset"))), {}) | given
        return cls.implied({name: fold_case(value) for name, value in given.items()}) | given

    @classmethod
    def implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The defaults that depend on other options."""
        return {}

    def assumed(self) -> dict[str, Any]:
        """What a run folder from before an option existed is taken to have had: its default."""
        return {name: field.default for name, field in type(self).model_fields.items() if name in self.settings()}


class SearchArchitectureOptions(FitOptions):
    """Search for a cell that is robust to attacks or noise."""

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {
            "eps": 0.01,
            "lr": 0.1,
            "weight_decay": 3e-3,
            "architecture_lr": 6e-4,
            "gamma": 1,
            "robust_weights": False,
        },
        "quick": {"channels": 8, "layers": 3, "batch_size": 32, "lr": 0.05, "architecture_lr": 0.01, "steps": 2},
    }

    method: Annotated[
        Literal[
            "darts", "pc-darts", "nasp", "fair-darts", "smooth-darts", "weight-sharing", "predictor", "random", "de"
        ],
        Name,
    ] = "darts"
    """The search method."""
    objective: Any = "fgsm"
    """clean, an attack, corruption, perturbation, system, jacobian, hessian, a part such as snow, or fgsm+0.5*snow."""
    robust_weights: bool = True
    """Whether the objective also trains the supernet's weights, which otherwise get the clean loss."""
    warmup: Annotated[int, Field(ge=0)] = 0
    """How many of the epochs train the weights alone."""
    architecture_lr: Positive = 6e-4
    """The learning rate of the architecture weights. For fair-darts it is 0.003 by default."""
    order: Annotated[int, Field(ge=1, le=2)] = 1
    """With 2, the architecture step looks one weight step ahead."""
    smoothing: Annotated[Literal["random", "adversarial"], Name] = "random"
    """How smooth-darts perturbs the mix."""
    trials: Count = 30
    """How many cells the methods without gradients score. For weight-sharing it is 100 by default."""
    population: Annotated[int, Field(ge=4)] | None = None
    """Of de. By default a quarter of the trials, from 4 to 20."""
    max_parameters: Count | None = None
    """The most that the cells' network may have, at these channels and layers."""
    max_latency: Positive | None = None
    """The most milliseconds that it may take for one image on this device, as estimated from its parts."""

    @classmethod
    def implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        method, preset = str(given.get("method")), str(given.get("preset"))
        epochs = {"quick": 1}.get(preset, 5) if method in RETRAINING else {"quick": 4}.get(preset, 50)
        trials = (
            {"quick": 30, "paper": 1000}.get(preset, 100)
            if method == "weight-sharing"
            else {"quick": 8}.get(preset, 30)
        )
        return {"epochs": epochs, "trials": trials} | ({"architecture_lr": 3e-3} if method == "fair-darts" else {})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.warmup >= self.epochs:
            raise ValueError(f"epochs ({self.epochs}) includes warmup ({self.warmup}), so it must be larger")
        if self.method == "pc-darts" and self.channels % 4:
            raise ValueError("pc-darts mixes a quarter of the channels, so channels must be a multiple of 4")
        if self.order == 2 and not self.method.endswith("darts"):
            raise ValueError(f"{self.method} has no second order. Leave order out")
        return self


class TrainOptions(FitOptions):
    """Train a network, adversarially by default."""

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {"eps": 0.01, "channels": 36, "layers": 20},
        "quick": {"channels": 8, "layers": 5, "epochs": 10, "lr": 0.1, "steps": 2},
    }

    recipe: Annotated[Literal["pgd", "fast", "trades", "mart", "standard"], Name] = "pgd"
    """How to train. fast is N-FGSM, and standard uses no attack. With an objective, the default is standard."""
    objective: Any = None
    """A further loss, named as for search-architecture: corruption, jacobian, a saved attack and so on."""
    beta: Weight | None = None
    """The weight of the divergence in trades (6) and mart (5)."""
    awp: Share = 0.0
    """The size of adversarial weight perturbation, such as 0.01."""
    average: Share = 0.0
    """Keep an exponential average of the weights with this decay, such as 0.995, and return that."""
    drop_path: Share = 0.0
    """The chance to drop a cell's edge, reached at the end of the run. DARTS uses 0.2."""
    auxiliary: Weight = 0.0
    """The weight of the loss of a second head, two thirds along the cells. DARTS uses 0.4."""
    holdout: Annotated[int, Field(ge=0)] | None = None
    """Images kept back to choose the best epoch. By default a twentieth, if that is 10 or more, up to 1,000."""

    @classmethod
    def implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {} if given.get("objective") is None else {"recipe": "standard"}
