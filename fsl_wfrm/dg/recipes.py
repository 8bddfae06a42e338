"""The published settings, by name."""

from dataclasses import dataclass, field, replace
from typing import Any

from fsl_wfrm.dg.algorithms.search import Space, one_of, power, uniform, whole
from fsl_wfrm.dg.network.schedule import Schedule
from fsl_wfrm.errors import InputError, require_choice, require_integer


@dataclass(frozen=True)
class Recipe:
    name: str
    schedule: Schedule
    rho: float
    backbone: str = "resnet18.tv_in1k"
    image_size: int | None = None
    """If None, the backbone's default."""
    tune: str = "all"
    """Names a ResNet's parts, so other backbones are trained whole."""
    frozen: bool = False
    """Whether each image is encoded once, and only linear layers are trained."""
    decays: tuple[float, ...] = ()
    """Weight decays for selection to choose among, in a row with no perturbation."""
    radii: tuple[float, ...] = ()
    """Likewise, values of ρ."""
    splits: str = "official"
    seeds: int = 1
    search: int = 1
    space: Space = field(default_factory=dict)
    heterogeneous: bool = False
    targets: tuple[str, ...] = ()


_DOMAINBED = Recipe(
    "domainbed",
    Schedule(
        optimiser="adam",
        lr=5e-5,
        weight_decay=0.0,
        batch_size=32,
        shared_batch=False,
        steps=5001,
        epochs=None,
        validate_every=300,
        validate_first=True,
        augmentation="domainbed",
        augment_validation=True,
        freeze_batch_norm=True,
    ),
    rho=0.5,  # Unpublished: the middle of the range that is searched.
    splits="domainbed",
    seeds=3,
    search=20,
    space={
        "lr": power(10, -5, -3.5),
        "batch_size": whole(power(2, 3, 5.5)),
        "weight_decay": power(10, -6, -2),
        "dropout": one_of(0.0, 0.1, 0.5),
        "rho": uniform(0, 1),
    },
)

_RECIPES = (
    Recipe(
        "default",
        Schedule(
            lr=1e-3, shared_batch=False, epochs=30, augmentation="standard", freeze_batch_norm=True
        ),
        rho=1.5,
        backbone="resnet18.a1_in1k",
    ),
    Recipe(
        "frozen",
        Schedule(
            optimiser="adam",
            lr=0.03,
            weight_decay=0.0,
            batch_size=64,
            shared_batch=False,
            steps=500,
            epochs=None,
            milestones=((0.7, 10),),
            validate_every=500,
        ),
        rho=0.2,
        backbone="dinov2-small",
        frozen=True,
        decays=(0.0, 1e-5, 1e-4, 1e-3),
        radii=(0.05, 0.1, 0.2, 0.4),
    ),
    Recipe("pacs", Schedule(lr=2e-3, batch_size=16, epochs=50), rho=1.5),
    Recipe(
        "vlcs",
        Schedule(lr=2e-4, batch_size=64, epochs=30, augmentation="standard"),
        rho=6.5,
        backbone="alexnet",
    ),
    Recipe(
        "officehome",
        Schedule(
            lr=1e-3, batch_size=32, epochs=50, milestones=((40 / 50, 10),), augmentation="standard"
        ),
        rho=0.45,
    ),
    _DOMAINBED,
    replace(
        _DOMAINBED,
        name="domainbed-mnist",
        schedule=replace(
            _DOMAINBED.schedule, lr=1e-3, batch_size=64, validate_every=100, augmentation="none"
        ),
        backbone="domainbed-convnet",
        image_size=28,
        space={
            "lr": power(10, -4.5, -2.5),
            "batch_size": whole(power(2, 3, 9)),
            "rho": uniform(0, 1),
        },
    ),
    Recipe(
        "rotated-mnist",
        Schedule("amsgrad", 1e-3, 5e-5, batch_size=64, steps=5000, epochs=None, validate_every=100),
        rho=1.5,
        backbone="convnet",
        image_size=28,
    ),
    Recipe(
        "feature-critic-pacs",
        Schedule(
            lr=5e-4,
            weight_decay=5e-5,
            batch_size=32,
            shared_batch=False,
            steps=45_000,
            epochs=None,
            milestones=((15 / 45, 10),),
            validate_every=50,
        ),
        rho=6.5,
        backbone="alexnet-before-relu",
    ),
    Recipe(
        "decathlon",
        Schedule(
            optimiser="amsgrad",
            lr=5e-4,
            weight_decay=1e-4,
            batch_size=64,
            shared_batch=False,
            steps=20_000,
            epochs=None,
            milestones=((8 / 20, 10), (16 / 20, 100)),
            validate_every=500,
            augmentation="shift",
        ),
        rho=1.5,
        image_size=72,
        tune="layer3,layer4",
        heterogeneous=True,
        targets=("aircraft", "dtd", "vgg-flowers", "ucf101"),
    ),
)
RECIPES = {recipe.name: recipe for recipe in _RECIPES}
_OF_LAYOUT = {"mnist": "rotated-mnist", "decathlon": "decathlon"}


def choose_recipe(name: str | None, layout: str, **given: Any) -> Recipe:
    """The one that is named, or else the layout's, with the fields that were `given`."""
    if name is None:
        name = _OF_LAYOUT.get(layout, "default")
    require_choice("recipe", name, RECIPES)
    recipe = replace(RECIPES[name], **{k: value for k, value in given.items() if value is not None})
    require_choice("splits", recipe.splits, ("official", "domainbed"))
    require_integer("--seeds", recipe.seeds, 1, 1000)
    require_integer("--search", recipe.search, 1, 1000)
    if recipe.search > 1 and not recipe.space:
        raise InputError(
            f'The recipe "{name}" has no ranges to --search. Use --recipe domainbed, or give '
            "lists, such as --lr 0.001,0.01."
        )
    return recipe
