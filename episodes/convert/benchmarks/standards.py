"""What a whole copy of each benchmark holds."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fsl_wfrm.episodes.spec import ClassSpec
from fsl_wfrm.images.classfolders import SPLITS


@dataclass(frozen=True)
class Standard:
    sizes: Mapping[str, tuple[int, int | None]] = field(default_factory=dict)
    """The numbers of classes and of images in each split."""
    held_out: Mapping[str, set[str]] = field(default_factory=dict)
    """The classes of the val and test splits. Any other is a training class."""

    def split_of(self, name: str) -> str:
        return next((split for split, names in self.held_out.items() if name in names), "train")

    def differences(self, classes: Sequence[ClassSpec]) -> list[str]:
        """A copy may lack a whole split, but not part of one."""
        problems = []
        for split in SPLITS if self.sizes else ():
            sizes = [entry.size for entry in classes if entry.split == split]
            count, images = self.sizes.get(split, (0, 0))
            if sizes and len(sizes) != count:
                problems.append(f"its {split} split has {len(sizes)} classes, not {count}")
            elif sizes and images not in (None, sum(sizes)):
                problems.append(f"its {split} split has {sum(sizes)} images, not {images}")
        named = (entry for entry in classes if self.held_out and not _is_numbered(entry))
        if stray := next((e for e in named if e.split != self.split_of(e.name)), None):
            problems.append(f'"{stray.name}" is not a standard class of the {stray.split} split')
        return problems


def numbered(split: str, position: int) -> str:
    """The name of a class whose file gives it none."""
    return f"{split}_{position:03d}"


def _is_numbered(entry: ClassSpec) -> bool:
    return bool(re.fullmatch(rf"{entry.split}_\d+", entry.name))


def _words(text: str) -> list[str]:
    return text.split()


# In the order of CIFAR-100's labels.
CIFAR_100 = _words("""
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly
    camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile
    cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp
    lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain mouse mushroom
    oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
    possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake
    spider squirrel streetcar sunflower sweet_pepper table tank telephone television tiger tractor
    train trout tulip turtle wardrobe whale willow_tree wolf woman worm
""")
_CIFAR_VAL = _words("""
    beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle otter
    sea shark television tractor
""")
_CIFAR_TEST = _words("""
    baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail
    sweet_pepper table telephone wardrobe whale woman worm
""")

# The split of Ravi and Larochelle (2017).
_MINI_VAL = _words("""
    n01855672 n02091244 n02114548 n02138441 n02174001 n02950826 n02971356 n02981792 n03075370
    n03417042 n03535780 n03584254 n03770439 n03773504 n03980874 n09256479
""")
_MINI_TEST = _words("""
    n01930112 n01981276 n02099601 n02110063 n02110341 n02116738 n02129165 n02219486 n02443484
    n02871525 n03127925 n03146219 n03272010 n03544143 n03775546 n04146614 n04149813 n04418357
    n04522168 n07613480
""")

# The groups of Ren et al. (2018). None is itself a class of ImageNet.
TIERED_GROUPS = {
    "train": _words("""
        n01524359 n01674216 n01726692 n01844917 n02087551 n02092468 n02120997 n02370806 n02469914
        n02913152 n03125870 n03278248 n03297735 n03414162 n03419014 n03574816 n03800933 n04014297
        n04081844 n04451818
    """),
    "val": _words("n02098550 n03257877 n03405265 n03699975 n03738472 n03791235"),
    "test": _words("""
        n00020090 n01473806 n02103406 n02159955 n03839993 n04531098 n09287968 n15046900
    """),
}

EUROSAT = {
    *("AnnualCrop", "Forest", "HerbaceousVegetation", "Highway", "Industrial", "Pasture"),
    *("PermanentCrop", "Residential", "River", "SeaLake"),
}

_HUNDRED_CLASSES = {"train": (64, 38_400), "val": (16, 9_600), "test": (20, 12_000)}

STANDARDS = {
    "mini_imagenet": Standard(_HUNDRED_CLASSES, {"val": set(_MINI_VAL), "test": set(_MINI_TEST)}),
    "tiered_imagenet": Standard(
        {"train": (351, 448_695), "val": (97, 124_261), "test": (160, 206_209)}
    ),
    "cifar_fs": Standard(_HUNDRED_CLASSES, {"val": set(_CIFAR_VAL), "test": set(_CIFAR_TEST)}),
    "crop_disease": Standard({"test": (38, 43_456)}),
    "eurosat": Standard({"test": (10, 27_000)}),
    "isic": Standard({"test": (7, 10_015)}),
    "chestx": Standard({"test": (7, None)}),
    "meta_album": Standard(),
}
