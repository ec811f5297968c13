"""Comparing a model with the champion by their samples, where too few images are held out."""

import numpy as np

from models.config import SamplingConfig
from models.errors import ModelError
from tasks.artifacts.bundles import base_digest
from tasks.artifacts.stored_models import StoredModel
from tasks.evaluation.difference import Difference, Risks
from tasks.evaluation.measurement import in_reach
from tasks.evaluation.metrics.paired import Scores
from tasks.evaluation.pairing import IncomparableError
from tasks.evaluation.subject.measures import Readings, Scale
from tasks.evaluation.subject.probing import Contender, Probing

_FIRST_SEED = 1000
"""The challenger was chosen for its luck with the first seeds too, so it is judged on others."""
_TIMES_AS_MANY = 4
_TOLERANCE = 0.1
_TOO_FEW = "too few images are held out. Decide yourself with `tessera models promote`."


def contest(
    probing: Probing, ours: StoredModel, champion: StoredModel, risks: Risks
) -> tuple[bool, str]:
    """Return whether our model has surely more merit than the champion, and the reason."""
    if champion.spec.trigger != ours.spec.trigger:
        raise IncomparableError(f"They have different triggers, and {_TOO_FEW}")
    if base_digest(champion.files) != base_digest(ours.files):
        raise IncomparableError(f"They have different bases, and {_TOO_FEW}")
    height, width = probing.shape
    try:
        champion.spec.shape_for(width, height)
    except ModelError:
        raise IncomparableError(f"It cannot draw {width} by {height} px.") from None
    contenders = [
        Contender(label, in_reach(model, probing.context.root), SamplingConfig(**model.sampling))
        for label, model in {"the new model": ours, champion.uri: champion}.items()
    ]
    num_seeds = _TIMES_AS_MANY * probing.config.seeds
    probed = probing.samples(contenders, range(_FIRST_SEED, _FIRST_SEED + num_seeds))
    own, theirs = (_in_words(probed.scale, each) for each in probed.readings)
    # A `Difference` takes lower scores as better.
    scores = [
        Scores(-probed.scale.merit_by_seed(each), np.zeros(num_seeds)) for each in probed.readings
    ]
    outcome = Difference("merit", scores[0], scores[1], risks, _TOLERANCE).outcome
    conclusion = {
        "the same": f"That is the same to within {_TOLERANCE:.0%}.",
        "unsure": (
            "That is too close to tell. Raise choose.seeds, or look at both with `tessera "
            "playground` and decide with `tessera models promote`."
        ),
    }.get(outcome, f"So it is {outcome}.")
    num_samples = num_seeds * len(probing.prompts.all)
    return outcome == "better", (
        f"Too few images are held out for a loss, so {num_samples} samples of each decide. "
        f"Its merit is {own}, and that of {champion.uri} is "
        f"{theirs}. {conclusion}"
    )


def _in_words(scale: Scale, readings: Readings) -> str:
    measures = scale.measures(readings)
    shares = {"likeness": measures.likeness}
    if scale.can_judge_scenes:
        shares["prompt following"] = measures.prompt_following
    shares |= {"drift": measures.drift, "copies": measures.copying}
    listed = ", ".join(f"{name} {share:z.0%}" for name, share in shares.items())
    return f"{measures.merit:z.0%} ({listed})"
