"""Going on from a model that exists: what `dalle.init` takes over from its parent."""

from dataclasses import asdict, replace

from models.config import TransformerConfig
from tasks.config import DalleSettings, TaskWeights, VaeSettings
from tasks.stored_models import find_model

# Of the weights that are set. A task that is never practised is forgotten.
_REHEARSAL = 0.15


def inherit(vae: VaeSettings, dalle: DalleSettings, root: str) -> tuple[VaeSettings, DalleSettings]:
    """The settings with the parent's parts in place, and the parent pinned under `root`."""
    if not dalle.init:
        return vae, dalle
    parent = find_model(dalle.init)
    description, copy = parent.describe("transformer"), parent.copy_to(root)
    weights = asdict(dalle.tasks)
    rehearsal = _REHEARSAL * sum(weights.values())
    weights |= {task: rehearsal for task in description["tasks"] if not weights[task]}
    tokenizer = copy.files["tokenizer.json"].url
    return replace(vae, reuse=copy.uri), replace(
        dalle,
        init=copy.uri,
        tasks=TaskWeights(**weights),
        model=TransformerConfig(**description["model"]),
        text=replace(dalle.text, tokenizer=tokenizer, max_tokens=description["max_text_tokens"]),
    )
