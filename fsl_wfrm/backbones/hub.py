"""The files of a model in Hugging Face's format, in a local folder or a repository of the Hub."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import (
    _CACHED_NO_EXIST,
    constants,
    errors,
    hf_hub_download,
    try_to_load_from_cache,
)

from fsl_wfrm.errors import InputError, first_line

Config = dict[str, Any]

SHARDS = ".index.json"
"""How the name ends of a file that lists the shards of some weights."""
WEIGHT_FILES = (
    "model.safetensors",
    f"model.safetensors{SHARDS}",
    "pytorch_model.bin",
    f"pytorch_model.bin{SHARDS}",
)
OPEN_CLIP_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
CONFIG_FILES = ("config.json", "open_clip_config.json")


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    """A branch, a tag or a commit. None is the main branch."""

    def __str__(self) -> str:
        return self.name

    def find(self, *names: str) -> Path | None:
        """The first of these files that it has. Without a network, the first that is cached."""
        try:
            return next(filter(None, map(self._fetch, names)), None)
        except InputError:
            if (cached := self._first_cached(*names)) is None:
                raise
            return cached

    def commit(self) -> str | None:
        """What the revision stood for when its files were fetched. It names their folder."""
        path = self._first_cached(*CONFIG_FILES, *WEIGHT_FILES, *OPEN_CLIP_FILES)
        return path.parent.name if path else None

    def _fetch(self, file: str) -> Path | None:
        """None only if the Hub has said, now or earlier, that there is no such file."""
        is_commit = re.fullmatch("[0-9a-f]{40}", self.revision or "")
        if is_commit and self._cached(file) is _CACHED_NO_EXIST:  # A commit never changes.
            return None
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except Exception as error:
            is_local = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not is_local:
                return None
            if self._cached(file) is _CACHED_NO_EXIST:
                return None
            raise unavailable(self.name, error, file) from error

    def _first_cached(self, *names: str) -> Path | None:
        return next(
            (Path(path) for path in map(self._cached, names) if isinstance(path, str)), None
        )

    def _cached(self, file: str) -> object:
        try:
            return try_to_load_from_cache(self.name, file, revision=self.revision)
        except errors.HFValidationError as error:
            raise unavailable(self.name, error) from error


Source = Path | Repository


def find_file(source: Source, *names: str) -> Path | None:
    """The first of `names` that is there."""
    if isinstance(source, Repository):
        return source.find(*names)
    return next((source / name for name in names if (source / name).is_file()), None)


def weight_files(config: Config) -> tuple[str, ...]:
    """Where transformers looks for the weights of a model that has this configuration."""
    return (config["transformers_weights"],) if config.get("transformers_weights") else WEIGHT_FILES


def find_weights(source: Source, *names: str) -> Path:
    """The first of these files. If it lists shards, they all lie beside it afterwards."""
    path = find_file(source, *names)
    if path is None:
        whole = " or ".join(name for name in names if not name.endswith(SHARDS))
        raise InputError(f'"{source}" has no {whole}. Give its weights\' path.')
    for shard in shards_of(path):
        if find_file(source, shard) is None:
            raise InputError(f'"{source}" lacks {shard}, which {path.name} lists. Copy it again.')
    return path


def shards_of(path: Path) -> list[str]:
    """The names of the files that this one lists, if it is an index."""
    if not path.name.endswith(SHARDS):
        return []
    places = read_json(path).get("weight_map")
    if not places or not isinstance(places, dict):
        raise InputError(f"{path} lists no weights. Download it again.")
    return sorted(set(map(str, places.values())))


def unavailable(name: str, error: Exception, file: str = "") -> InputError:
    if isinstance(error, errors.GatedRepoError):
        remedy = (
            "It is gated. Accept its licence on its Hugging Face page, and then log in with "
            "`hf auth login` or set HF_TOKEN."
        )
    elif isinstance(error, errors.RevisionNotFoundError):
        remedy = "It has no such revision. Give one of its branches or tags, or a whole commit."
    elif isinstance(error, errors.RepositoryNotFoundError):
        remedy = "Check the name. If the repository is private, log in with `hf auth login`."
    elif isinstance(error, errors.LocalEntryNotFoundError) and constants.HF_HUB_OFFLINE:
        remedy = (
            f"HF_HUB_OFFLINE is set, and the cache lacks {file or 'them'}. Use this backbone once "
            "without that, or give --backbone a local file or folder."
        )
    else:
        remedy = "Check the name and the network, or give --backbone a local file or folder."
        remedy += f" ({type(error).__name__}: {first_line(error)})"
    return InputError(f'Cannot get the weights of "{name}". {remedy}')


def read_config(source: Source, name: str = "config.json") -> Config:
    """A JSON file of the model's, or {} if it has none."""
    path = find_file(source, name)
    return {} if path is None else read_json(path)


def read_json(path: Path) -> Config:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Download it again.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a model's configuration. Download it again.")
    return config
