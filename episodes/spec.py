"""What a dataset holds, apart from its pixels."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

from fsl_wfrm.errors import require_choice
from fsl_wfrm.images.classfolders import SPLIT_FOLDERS, SPLITS

POOLED = (
    'The splits of "%s" share classes. Only --protocol all-way keeps their images apart. For the '
    "others, each class's images are pooled, and all go in the test split."
)


def split_name(name: str) -> str:
    """One of `SPLITS`, accepting Meta-Dataset's spelling too."""
    split = SPLIT_FOLDERS.get(name.lower(), name.lower())
    require_choice("split", split, SPLITS)
    return split


@dataclass(frozen=True)
class ClassSpec:
    name: str
    size: int
    split: str = "test"
    group: str | None = None
    """The superclass that an episode stays within, such as an Omniglot alphabet."""


@dataclass(frozen=True)
class DatasetSpec:
    """Classes in the order of their images. A class's id is its position."""

    name: str
    classes: tuple[ClassSpec, ...]
    partial: bool = False
    """Whether this is an incomplete copy of a standard dataset."""
    official: bool = False
    """Whether it follows Meta-Dataset's conventions, which include ignoring EXIF rotation."""
    caveats: tuple[str, ...] = ()
    """Known ways in which this is not the data behind the published figures."""
    graph: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """For each split, the children of each inner node of its class hierarchy, as in ImageNet."""
    decoding: dict[str, Any] = field(default_factory=dict)
    """How its files become pictures, as `Decoding.stored` gives it."""
    image_splits: dict[str, dict[str, int]] = field(default_factory=dict)
    """Where the source's splits shared their classes: how many of a class's images came from each.

    They lie in the order of `SPLITS`. Only the all-way protocol keeps them apart.
    """

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """Class c owns the images from `starts[c]` up to `starts[c + 1]`."""
        return tuple(accumulate((entry.size for entry in self.classes), initial=0))

    def class_ids(self, split: str) -> list[int]:
        return [index for index, entry in enumerate(self.classes) if entry.split == split]

    def images_from(self, class_id: int, split: str) -> range:
        """The indices of a class's images that came from one of the `image_splits`."""
        counts = self.image_splits[self.classes[class_id].name]
        start = self.starts[class_id] + sum(counts[own] for own in SPLITS[: SPLITS.index(split)])
        return range(start, start + counts[split])

    def groups(self, split: str) -> dict[str, list[int]]:
        """The class ids of each superclass, or {} if the split has no hierarchy."""
        groups: dict[str, list[int]] = {}
        for index in self.class_ids(split):
            if (group := self.classes[index].group) is not None:
                groups.setdefault(group, []).append(index)
        return groups

    def nodes(self, split: str) -> dict[str, list[int]]:
        """The distinct class ids below each inner node of the graph, by the node's name."""
        children = self.graph.get(split, {})
        below = {self.classes[index].name: {index} for index in self.class_ids(split)}

        def leaves(node: str) -> set[int]:
            if node not in below:
                below[node] = set()  # So that a cycle ends.
                below[node] = set().union(*map(leaves, children.get(node, ())))
            return below[node]

        return {node: sorted(leaves(node)) for node in sorted(children)}
