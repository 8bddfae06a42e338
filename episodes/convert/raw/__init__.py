"""The datasets as their makers publish them, treated as Meta-Dataset treats them."""

from collections.abc import Callable

from fsl_wfrm.episodes.convert.raw import annotated, class_trees, omniglot, quickdraw, small
from fsl_wfrm.episodes.convert.source import Source
from fsl_wfrm.episodes.convert.specs import Specs
from fsl_wfrm.images.folders import Folder


def _holding(*paths: str) -> Callable[[Folder], bool]:
    return lambda root: any(map(root.file, paths))


# For each dataset, whether a folder holds it, and how to read it.
LAYOUTS: dict[str, tuple[Callable[[Folder], object], Callable[[Folder, Specs], Source]]] = {
    "ilsvrc_2012": (class_trees.is_imagenet, class_trees.imagenet),
    "ilsvrc_2012_v2": (lambda root: False, class_trees.imagenet_v2),
    "omniglot": (omniglot.recognises, omniglot.read),
    "aircraft": (_holding("data/images_box.txt", "images_box.txt"), annotated.aircraft),
    "cu_birds": (class_trees.is_birds, class_trees.birds),
    "dtd": (class_trees.is_textures, class_trees.textures),
    "quickdraw": (quickdraw.recognises, quickdraw.read),
    "fungi": (annotated.is_fungi, annotated.fungi),
    "vgg_flower": (_holding("imagelabels.mat"), annotated.flowers),
    "traffic_sign": (lambda root: root.folder(class_trees.SIGNS), class_trees.traffic_signs),
    "mscoco": (_holding(*annotated.COCO_ANNOTATIONS), annotated.coco),
    "mnist": (_holding(*small.MNIST_IMAGES), small.mnist),
    "cifar10": (_holding("batches.meta"), small.cifar10),
    "cifar100": (lambda root: root.file("meta") and root.file("test"), small.cifar100),
}
