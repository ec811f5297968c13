"""Every task, on a model with random weights: what must hold whatever it has learned."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from infra.images import ImagePolicy, encode_png
from models import conditions
from models.bundle import Bundle
from models.config import SamplingConfig
from models.errors import ModelError
from models.examples import Example, Text
from models.generators.common import Control
from models.generators.transformer.sequences import build_prompts, build_sequences
from models.interfaces import Runtime
from models.tasks import TASKS
from models.text.tokenizer import TextTokenizer
from models.windows import draw_in_windows, spans
from tasks.inference.preprocessing import Reader
from tests.models import tiny

HEIGHT = 16
WIDTH = 24
GRID = (4, 6)
TOKENIZER = TextTokenizer.train(["a red circle", "a blue square"] * 2, 300, 12)
IMAGES = np.random.default_rng(0).integers(0, 256, (5, HEIGHT, WIDTH, 3), np.uint8)
PROMPTS = ["a red circle", "", "a much longer prompt than the others"]
GREEDY = SamplingConfig(guidance=1, temperature=0)
FSQ = tiny.autoencoder(GRID, stages=((1, 8), (1, 8)), levels=(5, 3, 2))


def create(described):
    """Build a generator that can read the tokenizer's ids."""
    return described.family.create(replace(described, text_size=TOKENIZER.vocab_size))


def transformer(tasks=tuple(TASKS)):
    return tiny.randomised(create(tiny.spec(FSQ, tasks=tasks)))


def bundle_of(model):
    """Its images are oblong, which shows any confusion of rows with columns."""
    autoencoder = model.spec.autoencoder
    vae = tiny.randomised(autoencoder.kind.create(autoencoder))
    sampler = model.sampler(Runtime())
    return Bundle(vae, sampler, TOKENIZER, Reader.of(autoencoder), SamplingConfig(steps=4))


@pytest.fixture(scope="module")
def model():
    return transformer()


@pytest.fixture(scope="module")
def bundle(model):
    return bundle_of(model)


@pytest.mark.parametrize("options", [{}, {"edges": IMAGES[0]}, {"best_of": 5}])
def test_an_image_does_not_depend_on_its_neighbours(bundle, options):
    together = np.stack(bundle.generate(PROMPTS, 3, seed=4, batch_size=4, **options))
    alone = [i for p in PROMPTS for i in bundle.generate(p, 3, seed=4, batch_size=1, **options)]
    assert np.array_equal(together, np.stack(alone))
    assert len(np.unique(together, axis=0)) > 3


@pytest.mark.parametrize(("mode", "scale"), [("double", 2), ("low-level", 1)])
def test_an_upscaled_image_depends_on_its_own_input_alone(bundle, mode, scale):
    together = np.stack(bundle.upscale(IMAGES[:3], "a red circle", 2, mode=mode, batch_size=5))
    assert together.shape == (6, scale * HEIGHT, scale * WIDTH, 3)
    assert np.array_equal(together[4], bundle.upscale(IMAGES[2], "a red circle", mode=mode)[0])
    assert not np.array_equal(together[0], together[2])


def test_best_of_keeps_the_highest_scores_among_the_same_draws(bundle):
    drawn = bundle.generate("a red circle", 6)
    ordered = bundle.generate("a red circle", 6, best_of=6)
    scores = [image.info["score"] for image in ordered]
    assert scores == sorted(set(scores), reverse=True)
    assert all(np.array_equal(image, drawn[image.info["index"]]) for image in ordered)
    assert [i.info for i in bundle.generate("a red circle", 2, best_of=6)] == [
        i.info for i in ordered[:2]
    ]


@torch.no_grad()
def text_logits(model, codes, text):
    """After the image and `text`, without a cache."""
    batch = build_sequences([Example("image_to_text", Text(text), codes)], model.spec)
    return model.next_logits(batch.ids, batch.positions, batch.grid, "text")[0]


def test_a_score_is_the_sum_of_the_captions_log_probabilities(model):
    codes = np.arange(24).reshape(GRID)
    text = [5, 9, 2]
    targets = [*text, Control.END.id_in(model.spec)]
    expected = sum(
        text_logits(model, codes, text[:n]).log_softmax(0)[t] for n, t in enumerate(targets)
    )
    found = model.sampler(Runtime()).scores(np.stack([codes, codes]), [Text(text), Text([1] * 7)])[
        0
    ]
    assert found == pytest.approx(expected.item(), abs=1e-4)


def test_captions_equal_uncached_decoding_and_stop_at_their_end():
    model = transformer()
    end = Control.END.id_in(model.spec)
    model.text_head.weight.data[end] *= 4  # Or hardly any would end.
    codes = np.random.default_rng(1).integers(30, size=(24, *GRID))
    expected = []
    for each in codes:
        expected.append(text := [])
        while len(text) < 8 and (token := text_logits(model, each, text).argmax().item()) != end:
            text.append(token)
    assert model.sampler(Runtime()).texts(codes, [(0, 0)] * len(codes), GREEDY, 8) == expected
    assert len(set(map(len, expected))) > 1


def test_an_unreadable_image_keeps_its_place_in_a_ranking(bundle, tmp_path):
    scores = bundle.rank(
        "a red circle", [IMAGES[0], b"junk", tmp_path / "gone", encode_png(IMAGES[1])]
    )
    assert scores[1:3] == [None, None]
    assert scores[::3] == pytest.approx(
        bundle.rank("a red circle", IMAGES[:2], batch_size=1), abs=1e-4
    )


def test_sampling_reads_a_condition_as_training_does(model):
    condition = TASKS["super_resolution"].condition(IMAGES[0])
    prompt = Example("super_resolution", Text([3, 4]), condition=condition)
    (codes,) = model.sampler(Runtime()).images([prompt], [(0, 0)], GREEDY).numpy()
    seen = []
    with model.digits_out.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0])):
        other = Example("text_to_image", Text([1] * 6), codes)  # So that the first row is padded.
        model(build_sequences([replace(prompt, latents=codes), other], model.spec))
    predicted = model._image_logits(seen[0][: codes.size]).argmax(-1)
    assert predicted.tolist() == codes.ravel().tolist()


@pytest.mark.parametrize("grid", [1, 2, 3, 4, 5, 8, 32])
def test_windows_cover_any_grid(grid):
    reached = 0
    for start, end in spans(grid):
        assert start <= reached < end <= start + grid
        reached = end
    assert reached == 2 * grid


def test_a_window_keeps_what_earlier_windows_drew(model):
    sampler = model.sampler(Runtime())
    draw = sampler.images
    num_kept = []

    def watched(examples, keys, config, start):
        drawn = draw(examples, keys, config, start)
        assert torch.equal(drawn[start.kept], start.latents[start.kept])
        num_kept.append(start.kept.sum().item())
        return drawn

    sampler.images = watched
    example = Example("super_resolution", Text(), condition=conditions.from_small(IMAGES[0]))
    assert draw_in_windows(sampler, [example], [(0, 0)], SamplingConfig()).shape == (1, 8, 12)
    assert [count > 0 for count in num_kept] == [False] + [True] * 8


@pytest.mark.parametrize(
    ("task", "call"),
    [
        ("image_to_text", lambda bundle: bundle.caption(IMAGES)),
        ("image_to_text", lambda bundle: bundle.rank("a", IMAGES)),
        ("image_to_text", lambda bundle: bundle.generate("a", best_of=2)),
        ("super_resolution", lambda bundle: bundle.upscale(IMAGES)),
        ("edges_to_image", lambda bundle: bundle.generate("a", edges=IMAGES[0])),
    ],
)
def test_a_task_that_was_not_trained_is_refused_with_its_setting(task, call):
    with pytest.raises(ModelError, match=f"dalle.tasks.{task}=1"):
        call(bundle_of(transformer(["text_to_image"])))


def test_control_look_alikes_are_plain_text(model):
    (text,) = TOKENIZER.encode(["[BOI1] <|endoftext|> [ROI1]"], cut=False)
    ids = build_prompts([Example("text_to_image", text)], model.spec, "image").ids[0]
    assert (ids >= TOKENIZER.vocab_size).nonzero().flatten().tolist() == [0, len(ids) - 1]


def test_a_line_drawing_is_taken_as_edges_and_an_image_is_traced():
    reader = Reader(ImagePolicy(HEIGHT, width=WIDTH))
    image = Image.new("RGB", (WIDTH, HEIGHT))
    ImageDraw.Draw(image).rectangle((3, 3, 12, 12), fill="white")
    edges = conditions.canny(np.asarray(image))
    assert np.array_equal(reader.edges(image), edges)
    for lines in (edges, ~edges):
        drawing = Image.fromarray(lines)
        assert np.array_equal(reader.edges(drawing), edges)
        assert np.array_equal(reader.edges(drawing.resize((4 * WIDTH, 4 * HEIGHT))), edges)


@pytest.mark.parametrize(
    "call",
    [
        lambda bundle: bundle.generate("a", 10**9),
        lambda bundle: bundle.generate("a", best_of=10**9),
        lambda bundle: bundle.generate(["a"] * 10**4, 10**5),
        lambda bundle: bundle.upscale(IMAGES[0], n=10**9),
        lambda bundle: bundle.upscale([IMAGES[0]] * 100, n=10**5),
    ],
)
def test_more_images_than_memory_holds_are_refused(bundle, monkeypatch, call):
    monkeypatch.delattr(Bundle, "_draw")  # Without the limit, this test would exhaust the machine.
    with pytest.raises(ModelError, match=r"[Aa]t most"):
        call(bundle)
