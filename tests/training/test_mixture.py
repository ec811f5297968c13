from collections import Counter

import numpy as np
import pytest

from models.conditions import canny
from models.text.tokenizer import TextTokenizer
from tasks.evaluation.metrics.task_metrics import edge_f1, seam_ratio, word_f1
from tasks.stages.train_dalle.config import DalleSettings, TaskWeights
from tasks.stages.train_dalle.mixture import Mixture

TOKENIZER = TextTokenizer.train(["a"], 256, 8)
IMAGE = np.pad(np.full((4, 4, 3), 255, np.uint8), [(2, 2), (2, 2), (0, 0)])


def drawn(**weights):
    mixture = Mixture(DalleSettings(tasks=TaskWeights(**weights)), TOKENIZER)
    batch_uniforms = np.random.default_rng(0).random((3000, 3))
    return [
        mixture.draw(np.zeros(4), ["x", "y"], lambda: IMAGE, uniforms)
        for uniforms in batch_uniforms
    ]


def shares(values):
    return {value: count / len(values) for value, count in Counter(values).items()}


def test_captions_are_drawn_evenly_and_dropped_for_guidance():
    found = shares([TOKENIZER.decode(example.text.ids) for example in drawn()])
    assert found == pytest.approx({"x": 0.45, "y": 0.45, "": 0.1}, abs=0.025)


def test_tasks_follow_their_weights_and_get_their_conditions():
    examples = drawn(text_to_image=2, image_to_text=1, edges_to_image=1)
    expected = {"text_to_image": 0.5, "image_to_text": 0.25, "edges_to_image": 0.25}
    assert shares([example.task for example in examples]) == pytest.approx(expected, abs=0.025)
    assert all((e.condition is not None) == (e.task == "edges_to_image") for e in examples)


def test_the_figures_of_the_tasks():
    assert word_f1("A red circle", "a red square too") == pytest.approx(4 / 7)
    edges = canny(IMAGE)[None]
    assert (edge_f1(edges, IMAGE[None]), edge_f1(edges, 0 * IMAGE[None])) == (1, 0)
    ramp = np.broadcast_to(np.arange(16, dtype=np.uint8)[:, None], (1, 16, 16, 1)).copy()
    assert seam_ratio(ramp, cell=2) == 1
    ramp[:, :, 6:] += 4  # Windows hand over after 3 and 5 of the 8 tokens.
    assert seam_ratio(ramp, cell=2) == 3
