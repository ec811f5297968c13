"""The description of the evaluate stage's job."""

from dataclasses import dataclass

from models.config import SamplingConfig
from tasks.evaluation.config import EvaluateConfig
from tasks.jobs.job import Spec
from tasks.stages.train_dalle.config import DalleSettings


@dataclass(frozen=True)
class EvaluationSpec(Spec):
    KIND = "evaluation"
    VERSION = 2
    stage: DalleSettings
    evaluate: EvaluateConfig
    sampling: SamplingConfig
    longest_caption: int = 0
