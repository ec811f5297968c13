import collections
import itertools
import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader

from infra import storage
from infra.errors import UserError
from infra.images import ImagePolicy, load_image
from tasks.data import text_to_image_loaders
from tasks.data.loaders import streams
from tests.data.formats.support import encode, pixels, png, tar_bytes
from tests.support import hub_model

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def numbers(captions):
    """A tokenizer for captions that are numbers. An empty prompt is -1."""
    return [[int(caption or -1)] for caption in captions]


def write_shards(folder, sizes, image=png):
    """Captions count up through the shards, and keys start again in each."""
    counter = itertools.count()
    for shard, size in enumerate(sizes):
        files = []
        for key, n in zip(range(size), counter, strict=False):
            files += [(f"{key}.png", image(n)), (f"{key}.txt", str(n))]
        (folder / f"{shard:02}.tar").write_bytes(tar_bytes(files))
    return f"{folder}/{{00..{len(sizes) - 1:02}}}.tar"


def loaders(shards, **options):
    defaults = {"tokenizer": numbers, "batch_size": 4, "num_samples": 24, "resolution": 8}
    return text_to_image_loaders(shards, shards, **defaults | {"shuffle_buffer_size": 7} | options)


def ids(batches):
    return [n for batch in batches for n in batch.input_ids[:, 0].tolist()]


def content(batches):
    return [[tensor.numpy().tobytes() for tensor in batch[:3]] for batch in batches]


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path, [11, 5, 14])


@pytest.mark.parametrize("num_workers", [0, 1])
def test_batches_equal_the_image_policy_and_canny_after_resizing(tmp_path, num_workers):
    files = [encode(cv2.resize(pixels(n), (90, 60), interpolation=0), "JPEG") for n in range(3)]
    shards = write_shards(tmp_path, [3], files.__getitem__)
    loader = loaders(shards, resolution=32, num_workers=num_workers).eval
    assert isinstance(loader, DataLoader)
    ((image, control, input_ids, input_ids_2),) = loader
    expected = np.stack([load_image(file, ImagePolicy(32)) for file in files])
    edges = np.stack([cv2.Canny(each, 100, 200) for each in expected])
    assert torch.equal(image, torch.from_numpy(expected).permute(0, 3, 1, 2) / 127.5 - 1)
    assert torch.equal(control, torch.from_numpy(edges)[:, None].repeat(1, 3, 1, 1) / 255)
    assert control.unique().tolist() == [0, 1]
    assert input_ids.tolist() == [[0], [1], [2]]
    assert input_ids_2 is None
    assert next(iter(loaders(shards, canny=None).train)).control_image is None


def test_two_real_tokenizers_and_every_caption_extension(tmp_path):
    from transformers import AutoTokenizer

    captions = {"0.txt": "a cat", "1.caption": "a\ncat " * 9, "2.text": "", "3.json": "cat"}
    files = [(f"{n}.webp", encode(pixels(n), "WEBP")) for n in range(4)]
    files += (captions | {"3.json": '{"caption": "cat"}'}).items()
    (tmp_path / "a.tar").write_bytes(tar_bytes(files))
    first = AutoTokenizer.from_pretrained(hub_model("google-t5/t5-small"))
    second = Tokenizer(models.WordLevel({"<pad>": 0, "a": 1, "cat": 2}, "<pad>"))
    second.pre_tokenizer = pre_tokenizers.Whitespace()
    (batch,) = loaders(tmp_path, tokenizer=first, tokenizer_two=second, max_length=4).eval
    expected = first(list(captions.values()), padding="max_length", max_length=4, truncation=True)
    assert batch.input_ids.tolist() == expected["input_ids"]
    assert batch.input_ids_2.tolist() == [[1, 2, 0, 0], [1, 2, 1, 2], [0] * 4, [2, 0, 0, 0]]
    assert second.padding is None


def test_augmentation_is_for_training_only_and_edges_follow_it(tmp_path):
    wide = pixels(0, (12, 8))
    files = [("a.png", encode(wide)), ("a.txt", "1"), ("a.json", '{"captions": ["1", "2"]}')]
    (tmp_path / "a.tar").write_bytes(tar_bytes(files))

    def views(loader):
        found = set()
        for image, control, _, _ in loader:
            for original, edges in zip((image + 1) * 127.5, control, strict=True):
                original = original.round().byte().permute(1, 2, 0).contiguous().numpy()
                assert np.array_equal(edges[0] * 255, cv2.Canny(original, 100, 200))
                found.add(original.tobytes())
        return found

    crops = [wide[:, left : left + 8] for left in range(5)]
    options = {"center_crop": False, "random_flip": True, "proportion_empty_prompts": 0.25}
    train, evaluation = loaders(tmp_path, batch_size=100, num_samples=400, **options)
    assert views(train) == {each[:, ::step].tobytes() for each in crops for step in (1, -1)}
    assert views(evaluation) == views(loaders(tmp_path).train) == {crops[2].tobytes()}
    counts = collections.Counter(ids(train))
    assert counts == pytest.approx({-1: 100, 1: 150, 2: 150}, abs=30)
    assert ids(evaluation) == [1]


@pytest.mark.parametrize(
    ("sizes", "world_size", "num_workers"),
    [([13], 4, 0), ([1], 3, 0), ([7, 2, 9], 2, 2), ([3] * 7, 3, 0), ([9, 8], 1, 3)],
)
def test_ranks_agree_on_training_and_share_evaluation(tmp_path, sizes, world_size, num_workers):
    shards = write_shards(tmp_path, sizes)
    ranks = [
        loaders(shards, rank=rank, world_size=world_size, num_workers=num_workers, num_samples=25)
        for rank in range(world_size)
    ]
    assert sorted(n for each in ranks for n in ids(each.eval)) == list(range(sum(sizes)))
    steps = -(-25 // (4 * world_size))
    for train, _ in ranks:
        assert [len(batch.image) for batch in train] == [4] * steps
        assert (len(train), train.num_batches) == (steps, steps)
        assert train.num_samples == steps * 4 * world_size


def test_ranks_that_share_one_shard_cover_it_without_overlap(tmp_path):
    shards = write_shards(tmp_path, [32])
    options = {"world_size": 4, "num_samples": 32, "shuffle_buffer_size": 8}
    seen = [n for rank in range(4) for n in ids(loaders(shards, rank=rank, **options).train)]
    assert sorted(seen) == list(range(32)) != seen


def test_short_epochs_reach_the_ends_of_the_shards(shards):
    train = loaders(shards, num_samples=4, shuffle_buffer_size=6).train
    counts = collections.Counter(n for _ in range(15) for n in ids(train))
    assert counts == dict.fromkeys(range(30), 2)


def test_the_seed_alone_decides(shards):
    state = torch.get_rng_state()
    first, again, other = (loaders(shards, seed=seed).train for seed in (1, 1, 2))
    assert (epoch := ids(first)) == ids(again) != ids(other)
    assert ids(first) != epoch
    assert torch.equal(state, torch.get_rng_state())


def test_the_rank_comes_from_torchrun(shards, monkeypatch):
    expected = ids(loaders(shards, rank=1, world_size=2).eval)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert ids(loaders(shards).eval) == expected


@pytest.mark.parametrize(
    ("num_workers", "persistent", "stops"), [(0, False, range(11)), (2, True, [3]), (2, False, [8])]
)
def test_resuming_is_exact_even_with_broken_images(tmp_path, num_workers, persistent, stops):
    shards = write_shards(tmp_path, [11, 5, 14], lambda n: png(n)[: 50 if n % 7 == 0 else None])
    options = {"random_flip": True, "proportion_empty_prompts": 0.3, "num_samples": 20}
    options |= {"num_workers": num_workers, "persistent_workers": persistent}
    whole = loaders(shards, **options).train
    batches = []
    states = [whole.state_dict()]
    for _ in range(3):
        for batch in whole:
            batches += content([batch])
            states.append(json.loads(json.dumps(whole.state_dict())))
    for stop in stops:
        resumed = loaders(shards, **options).train
        resumed.load_state_dict(states[stop])
        end = stop // 5 * 5 + 5
        assert content(resumed) == batches[stop:end]
        if end < 15:
            assert content(resumed) == batches[end : end + 5]


def test_resuming_reads_little_and_any_ranks_state_serves(tmp_path, monkeypatch):
    shards = write_shards(tmp_path, [10] * 6)
    ranks = [loaders(shards, rank=rank, world_size=2, num_samples=16).train for rank in range(2)]
    for loader in ranks * 20:
        ids(loader)
    states = [loader.state_dict() for loader in ranks]
    expected = ids(ranks[1])
    opened = []
    open_shard = streams.open_shard
    monkeypatch.setattr(streams, "open_shard", lambda url: opened.append(url) or open_shard(url))
    counts = []
    for state in states:
        resumed = loaders(shards, rank=1, world_size=2, num_samples=16).train
        resumed.load_state_dict(state)
        assert ids(resumed) == expected
        counts.append(len(opened))
        opened.clear()
    assert counts[1] <= 3 < 16 <= counts[0]
    with pytest.raises(UserError, match="world_size 2, and this loader has 1"):
        loaders(shards).train.load_state_dict(states[0])


def test_the_datasets_work_in_a_loader_of_ones_own(shards):
    train, evaluation = loaders(shards)
    epochs = [ids(train), ids(train)]
    dataset = loaders(shards).train.dataset
    assert ids(DataLoader(dataset, batch_size=None)) == epochs[0]
    dataset.set_epoch(1)
    assert ids(dataset) == epochs[1]
    spawned = DataLoader(evaluation.dataset, None, num_workers=1, multiprocessing_context="spawn")
    assert ids(spawned) == list(range(30))


def test_whatever_is_left_out_is_named(tmp_path, caplog):
    write_shards(tmp_path, [4, 4], lambda n: b"oops" if n == 1 else png(n))
    (tmp_path / "01.tar").write_bytes((tmp_path / "01.tar").read_bytes()[: 2 * 2048])
    (tmp_path / "03.tar").write_bytes(tar_bytes([("x.png", png(0))]))
    expected = {
        f"{tmp_path}/00.tar:1": "not an image",
        f"{tmp_path}/01.tar": "truncated",
        f"{tmp_path}/02.tar": "missing",
        f"{tmp_path}/03.tar:x": "no caption",
    }
    for loader in loaders(f"{tmp_path}/0{{0..3}}.tar", num_workers=1, num_samples=40):
        caplog.clear()
        assert set(ids(loader)) == {0, 2, 3, 4, 5}
        assert loader.rejects == expected
        assert all(caplog.text.count(f"Skipped {where}: ") == 1 for where in expected)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([("a.png", png(0)), ("a.npy", "")], "the fields are png, npy"),
        ([("a.png", "<html>"), ("a.txt", "1")], "not an image"),
        ([], "they are empty"),
    ],
)
def test_no_usable_sample_is_an_error_and_not_a_hang(tmp_path, files, message):
    (tmp_path / "a.tar").write_bytes(tar_bytes(files))
    for loader in loaders(tmp_path):
        with pytest.raises(UserError, match=message):
            ids(loader)


def test_every_way_to_name_shards(shards, tmp_path):
    paths = sorted(tmp_path.iterdir())
    (tmp_path / "._00.tar").write_bytes(b"litter")
    for path in paths:
        storage.write_bytes(f"memory://{path}", path.read_bytes())
    forms = [tmp_path, paths, f"{tmp_path}/*.tar", "::".join(map(str, paths))]
    for form in [*forms, f"memory://{tmp_path}/*.tar", f"memory://{shards}", f"pipe:cat {shards}"]:
        assert ids(loaders(form, allow_pipe=True).eval) == list(range(30)), form


def test_pipes_need_permission_and_their_failures_are_raised(shards, tmp_path):
    with pytest.raises(UserError, match="allow_pipe=True"):
        loaders(f"pipe:touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UserError, match="status 3"):
        ids(loaders(f"pipe:head -c 5000 {tmp_path}/00.tar; exit 3", allow_pipe=True).eval)


def test_a_dropped_connection_is_retried_and_never_a_reject(tmp_path, web, monkeypatch):
    monkeypatch.setattr(streams, "_RETRY_SECONDS", (0, 0))
    write_shards(tmp_path, [300])
    web.drops = 2
    loader = loaders(f"{web.url}/0{{0,1}}.tar").eval
    assert ids(loader) == list(range(300))
    assert loader.rejects == {f"{web.url}/01.tar": "missing"}
    web.drops = 99
    with pytest.raises(UserError, match=r"00\.tar could not be read in 3 tries"):
        ids(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"num_samples": None}, "num_samples"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"rank": 0}, "Give both"),
        ({"proportion_empty_prompts": 10}, "Give 0 to 1"),
        ({"canny": True}, "two thresholds"),
        ({"tokenizer": "gpt2"}, "the tokenizer itself"),
    ],
)
def test_bad_settings_are_refused_at_once(shards, options, message):
    with pytest.raises(UserError, match=message):
        loaders(shards, **options)


@pytest.mark.parametrize("name", ["none-{0..3}.tar", "*.tar", ""])
def test_no_shards_are_refused_at_once(tmp_path, name):
    with pytest.raises(UserError, match=r"does not exist|no tar file"):
        loaders(tmp_path / name)


@pytest.mark.slow
def test_imports_are_light_and_work_beside_a_users_models_py(tmp_path):
    (tmp_path / "models.py").write_text("raise SystemExit('the wrong models')")
    (tmp_path / "train.py").write_text(
        "import sys, tasks.data.config\n"
        "assert 'torch' not in sys.modules\n"
        "from tasks.data import *\n"
        "assert prior_loaders and read_latents and text_to_image_loaders\n"
        "print(sorted({'mlflow', 'prefect', 'ray', 'transformers'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, text=True)
    assert output == "[]\n"
