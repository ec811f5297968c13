"""Copies are found, and pictures that are merely alike are not."""

import io
import itertools
import random

import numpy as np
import pytest
from PIL import Image, ImageDraw
from skimage import data

from benchmarks.planted import blank, spoiled_copy
from infra.runtime import mapping
from tasks.data.dedup import duplicates
from tasks.data.dedup.duplicates import find_copies, is_copy
from tasks.data.dedup.fingerprints import fingerprint, is_blank
from tasks.data.scratch import scratch_database
from tests.curation.support import scene


def printed(image):
    return fingerprint(image), min(image.size)


def copies_among(images, verdicts=None):
    numbered = ((number, *printed(each)) for number, each in enumerate(images))
    return dict(find_copies(scratch_database(), numbered, verdicts=verdicts))


def spoiled(image, kind, seed):
    copy, quality = spoiled_copy(image, kind, random.Random(seed))
    copy.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


@pytest.mark.parametrize("kind", ["resized", "recompressed", "cropped", "all"])
def test_a_photographs_copy_is_found_whichever_comes_first(kind):
    photo = Image.fromarray(data.astronaut()).resize((256, 256))
    for seed in range(3):
        pair = [photo, spoiled(photo, kind, seed)]
        assert copies_among([scene(0), *pair]) == copies_among([scene(0), *pair[::-1]]) == {2: 1}


def test_another_shot_of_the_same_scene_is_no_copy():
    left, right, _ = data.stereo_motorcycle()
    photo = Image.fromarray(left)
    assert not copies_among([photo, Image.fromarray(right)])
    assert not copies_among([photo, photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT)])


def test_drawings_that_differ_in_a_colour_or_a_detail_are_no_copies():
    def clock(face, hand):
        pen = ImageDraw.Draw(image := Image.new("RGB", (128, 128), "white"))
        pen.ellipse((8, 8, 120, 120), face)
        pen.line((64, 64, *hand), "black", 6)
        return image

    clocks = [clock("gold", (64, 20)), clock("gold", (90, 28)), clock("orange", (64, 20))]
    assert copies_among([*clocks, clocks[1].resize((90, 90))]) == {3: 1}


def test_drawings_that_differ_in_the_tone_of_a_small_part_are_no_copies():
    def skier(skin):
        image = Image.new("RGB", (256, 256), "white")
        pen = ImageDraw.Draw(image)
        pen.line((20, 230, 240, 190), "royalblue", 18)
        pen.polygon([(70, 210), (110, 80), (170, 90), (190, 190), (140, 140)], "crimson")
        pen.ellipse((110, 20, 175, 85), "dimgray")
        pen.ellipse((135, 45, 160, 70), skin)
        return image.reduce(4)

    skiers = [skier(skin) for skin in [(247, 222, 206), (243, 210, 162), (213, 171, 136)]]
    assert copies_among([*skiers, spoiled(skiers[1], "resized", 0)]) == {3: 1}


def test_the_index_leaves_what_comparing_every_pair_would_even_in_large_groups():
    images = [scene(seed) for seed in range(30)]
    images += [images[n % 2].resize((100 + n, 90 + n)) for n in range(60)]
    images += [images[5], images[5]]
    copies = copies_among(images)
    assert copies == {30 + n: n % 2 for n in range(60)} | {90: 5, 91: 5}
    left = [printed(each) for number, each in enumerate(images) if number not in copies]
    assert not any(itertools.starmap(is_copy, itertools.combinations(left, 2)))


def test_workers_give_the_verdicts_that_the_search_gives_alone(monkeypatch):
    images = [scene(n % 4, (100 + n, 90 + n)) for n in range(24)]
    images += [scene(1).crop((3, 2, 96, 76)), scene(9)]
    with monkeypatch.context() as plain:
        plain.setattr(duplicates._Judge, "compare_ahead", lambda *_: None)
        expected = copies_among(images)
    assert len(expected) == 21
    monkeypatch.setattr(duplicates, "_IMAGES_PER_TASK", 4)
    monkeypatch.setattr(mapping, "_SECONDS_WORTH_PROCESSES", 0)
    verdicts = {}
    assert copies_among(images, verdicts) == expected
    monkeypatch.setattr(duplicates, "is_copy", None)
    assert copies_among(images, verdicts) == expected


def test_no_images_and_blank_ones_are_no_trouble():
    assert not copies_among([])
    white, black = Image.new("RGB", (9, 9), "white"), Image.new("RGB", (1, 1))
    assert copies_among([white, black, white, scene(0)]) == {2: 0}


def test_a_thin_line_is_a_picture_and_noise_is_not():
    ImageDraw.Draw(line := Image.new("RGB", (400, 400), "white")).line((50, 50, 300, 90), "black")
    assert not is_blank(fingerprint(line))
    assert is_blank(fingerprint(blank(4))) and np.asarray(blank(4)).std() > 2
