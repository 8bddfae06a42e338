"""The text tower of a CLIP or a SigLIP. It is in memory only while it runs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.backbones import hub
from fsl_wfrm.backbones.backbone import Backbone, TextTower
from fsl_wfrm.backbones.checkpoints import hash_weights
from fsl_wfrm.backbones.from_transformers import load_text_tower, using_transformers
from fsl_wfrm.errors import InputError

A_TEXT_TOWER = (
    "a text tower, as the CLIP and SigLIP models of transformers have, such as "
    "google/siglip-base-patch16-224 and openai/clip-vit-base-patch16"
)

_VOCABULARIES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json")
_BATCH = 64


@torch.no_grad()
def embed_texts(backbone: Backbone, texts: Sequence[str], device: torch.device) -> Tensor:
    """[texts, width] on the CPU, each of length 1. The tower runs in float32."""
    tower = _tower(backbone)
    with using_transformers(backbone.name) as library, torch.random.fork_rng(devices=[]):
        tokenizer = _tokenizer(library, tower.source, backbone.commit)
        model = load_text_tower(library, tower)
        # SigLIP was trained on lower case at its full length, and reads the last position. CLIP's
        # tokenizer lowers the case itself, and its feature ignores whatever follows the text.
        length = model.config.max_position_embeddings
        lowered = [text.lower() for text in texts]
        tokens = tokenizer(lowered, padding="max_length", max_length=length, padding_side="right")
        for text, own in zip(texts, tokens["input_ids"], strict=True):
            if len(own) > length:
                raise InputError(
                    f'"{text}" has {len(own)} tokens, and the text tower reads at most {length}. '
                    "Shorten the --prompt, or give the class fewer words with --names."
                )
    model.to(device)
    batches = torch.tensor(tokens["input_ids"]).to(device).split(_BATCH)
    output = "text_embeds" if hasattr(model, "text_projection") else "pooler_output"
    parts = [model(input_ids=batch)[output] for batch in batches]
    if not (embeddings := torch.cat(parts).cpu()).isfinite().all():
        raise InputError(f'The text tower of "{backbone.name}" gives NaN. Check its weights.')
    return F.normalize(embeddings)


def text_fingerprint(backbone: Backbone) -> str:
    """SHA-256 of the tower's weights, which the backbone's own fingerprint leaves out."""
    tower = _tower(backbone)
    return hash_weights(tower.part, tower.read().tensors)


def _tower(backbone: Backbone) -> TextTower:
    if backbone.text_tower is None:
        raise InputError(f'Class names need {A_TEXT_TOWER}. "{backbone.name}" has none.')
    return backbone.text_tower


def _tokenizer(library: Any, source: hub.Source, commit: str | None) -> Any:
    if isinstance(source, hub.Repository):
        source = hub.Repository(source.name, commit or source.revision)
    # With no vocabulary, transformers would make an empty one, in which all words are the same.
    if hub.find_file(source, *_VOCABULARIES) is None:
        raise InputError(
            f'"{source}" has no tokenizer, so it cannot read class names. Save one beside its '
            "weights, with save_pretrained."
        )
    revision = source.revision if isinstance(source, hub.Repository) else None
    return library.AutoTokenizer.from_pretrained(
        str(source), revision=revision, trust_remote_code=False
    )
