"""From paths to domains."""

import io
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from fsl_wfrm.dg.domains.decathlon import decathlon_names, read_decathlon
from fsl_wfrm.dg.domains.domain import Domain
from fsl_wfrm.dg.domains.rotated import dealt_digits, has_mnist, shared_digits
from fsl_wfrm.dg.domains.trees import find_lists, read_domain, read_tree
from fsl_wfrm.episodes.store import Store, is_hdf5
from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.classfolders import unwrap
from fsl_wfrm.images.folders import File, Folder, composed, open_folder
from fsl_wfrm.images.labelled import is_list, read_labelled

logger = logging.getLogger(__name__)


def recognise(paths: Sequence[Path]) -> str:
    """The layout: "separate" for one path a domain, or else "mnist", "decathlon" or "tree"."""
    if not paths:
        raise InputError("Give the folder that holds the domains, or one path for each domain.")
    if len(paths) > 1:
        return "separate"
    root = _root(paths[0])
    return "mnist" if has_mnist(root) else "decathlon" if decathlon_names(root) else "tree"


def read_domains(paths: Sequence[Path], stack: ExitStack, *, dealt: bool = False) -> list[Domain]:
    """The domains. Stores stay open until `stack` closes. `dealt` picks DomainBed's digits."""
    layout = recognise(paths)
    if layout != "separate":
        mnist = dealt_digits if dealt else shared_digits
        read = {"mnist": mnist, "decathlon": read_decathlon, "tree": read_tree}[layout]
        return read(_root(paths[0]))
    domains: dict[str, Domain] = {}
    for path in paths:
        domain = _one_domain(path, stack)
        if domains.setdefault(domain.name, domain) is not domain:
            raise InputError(f'Two of the paths give a domain named "{domain.name}". Rename one.')
    return sorted(domains.values(), key=lambda domain: domain.name)


def check_shared_classes(domains: Sequence[Domain]) -> None:
    """Domains may lack classes. They may not look as if they spelt a class differently."""
    holders = Counter(name for domain in domains for name in domain.classes)
    problems = [
        f'\n  "{domain.name}" lacks {quoted(lacking[:8])}' + " and more" * (len(lacking) > 8)
        for domain in domains
        if (lacking := sorted(holders.keys() - set(domain.classes)))
    ]
    if len(problems) == len(domains) and min(holders.values()) == 1:
        raise InputError(
            f"The domains do not have the same classes:{''.join(problems)}\nMake the class "
            "folders' names agree, or use --heterogeneous if they are meant to differ."
        )
    if problems:
        logger.warning(
            "Some domains lack classes:%s\nA target's images of a class that no source has count "
            "as errors.",
            "".join(problems),
        )


def _root(path: Path) -> Folder:
    if is_hdf5(path) or is_list(path):
        raise InputError(f"{path} is one domain. Give a path for each of at least two.")
    root = open_folder(path)
    while len(inner := root.folders()) == 1 and not has_mnist(root) and not decathlon_names(root):
        (wrapped,) = inner.values()
        if find_lists([root]) or not (wrapped.folders() or has_mnist(wrapped)):
            break
        root = wrapped
    return root


def _one_domain(path: Path, stack: ExitStack) -> Domain:
    name = composed(path.resolve().name if path.is_dir() else path.stem)
    if is_list(path):
        files, names, _ = read_labelled(path)
        return Domain.of(name, [(f, label, None) for f, label in zip(files, names, strict=True)])
    if not (is_hdf5(path) or path.suffix in (".h5", ".hdf5")):
        return read_domain(name, unwrap(open_folder(path)))
    store = stack.enter_context(Store(path))

    def stream(index: int) -> io.BytesIO:
        return io.BytesIO(store.read(index))

    # `int` gives a size of 0, which means unknown.
    files = [File(f"Image {i} of {path}", partial(stream, i), int) for i in range(len(store))]
    classes = store.spec.classes
    labels = np.repeat([entry.name for entry in classes], [entry.size for entry in classes])
    return Domain.of(store.name, [(f, str(c), None) for f, c in zip(files, labels, strict=True)])
