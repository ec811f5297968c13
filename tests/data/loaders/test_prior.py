import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

from infra import storage
from infra.errors import UserError
from tasks.data import prior_loaders
from tasks.data.loaders import prior

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
SIZES = [13, 0, 30, 1, 6]


def save(url, array):
    np.save(file := io.BytesIO(), array)
    storage.write_bytes(str(url), file.getvalue())


def write_embeddings(root, sizes=SIZES, width=3):
    """Row n's image embedding is all n, its text embedding all -n, and its caption "n"."""
    for file, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        images = np.repeat(rows[:, None], width, 1).astype(np.float16)
        save(f"{root}/img_emb/img_emb_{file}.npy", images)
        save(f"{root}/text_emb/text_emb_{file}.npy", -images)
        table = pa.table({"caption": pa.array(map(str, rows), pa.string()), "n": rows})
        pq.write_table(table, sink := io.BytesIO(), row_group_size=7)
        storage.write_bytes(f"{root}/metadata/metadata_{file}.parquet", sink.getvalue())
    return root


def loaders(root, captions=False, **options):
    text = {"metadata": f"{root}/metadata"} if captions else {"text_embeddings": f"{root}/text_emb"}
    defaults = {"batch_size": 4, "train_fraction": 0.8, "eval_fraction": 0.1}
    return prior_loaders(f"{root}/img_emb", **text | defaults | options)


def rows(loader):
    """The row numbers, once each batch is seen to pair an image with its own text."""
    found = []
    for image, text in loader:
        numbers = image[:, 0].long().tolist()
        assert image.dtype == torch.float32
        assert text == list(map(str, numbers)) if isinstance(text, list) else text.equal(-image)
        found += numbers
    return found


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(prior, "_WINDOW_ROWS", 12)
    monkeypatch.setattr(prior, "_STRETCH_ROWS", 3)
    monkeypatch.setattr(prior, "_FILES_AT_ONCE", 2)
    return write_embeddings(tmp_path)


@pytest.mark.parametrize("captions", [False, True])
@pytest.mark.parametrize("num_workers", [0, 3])
def test_splits_come_in_order_with_any_number_of_workers(root, captions, num_workers):
    splits = loaders(root, captions, num_workers=num_workers, start=5, num_samples=40)
    assert all(isinstance(each, DataLoader) for each in splits)
    expected = [range(5, 37), range(37, 41), range(41, 45)]
    assert [rows(each) for each in splits] == list(map(list, expected))
    assert [each.dataset.rows for each in splits] == expected
    assert [len(each) for each in splits] == [8, 1, 1]


def test_captions_become_tokens_and_splits_may_be_empty(root):
    options = {"train_fraction": 1, "eval_fraction": 0, "batch_size": 50}
    splits = loaders(root, True, tokenizer=lambda texts: [[int(t), 0] for t in texts], **options)
    ((_, tokens),) = splits.train
    assert tokens.tolist() == [[n, 0] for n in range(50)]
    assert list(splits.eval) == list(splits.test) == []


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_share_every_split(root, shuffle):
    ranks = [loaders(root, True, rank=rank, world_size=3, shuffle=shuffle) for rank in range(3)]
    assert [len(list(each.train)) for each in ranks] == [len(ranks[0].train)] * 3
    for split, expected in enumerate([range(40), range(40, 45), range(45, 50)]):
        assert sorted(n for each in ranks for n in rows(each[split])) == list(expected)


def test_shuffling_follows_the_seed_and_the_epoch(root):
    options = {"shuffle": True, "num_workers": 2}
    persistent = loaders(root, persistent_workers=True, **options)
    first = rows(persistent.train)
    second = rows(persistent.train)
    assert sorted(first) == sorted(second) == list(range(40)) != first != second
    resumed = loaders(root, **options).train
    resumed.set_epoch(1)
    assert rows(resumed) == second
    assert rows(loaders(root, seed=1, **options).train) != first
    assert rows(persistent.eval) == list(range(40, 45))


@pytest.mark.parametrize("captions", [False, True])
def test_other_file_systems(tmp_path, captions):
    assert rows(loaders(write_embeddings(f"memory://{tmp_path}"), captions).train) == [*range(40)]


def test_only_the_wanted_rows_are_fetched(tmp_path, web):
    write_embeddings(tmp_path, [1000, 1000], width=512)
    train = loaders(web.url, start=995, num_samples=10, train_fraction=1, eval_fraction=0).train
    web.sent.clear()
    assert rows(train) == list(range(995, 1005))
    assert sum(size for _, size in web.sent) == 2 * 10 * 512 * 2
    assert rows(loaders(web.url, True, start=1990, num_workers=1).train) == [*range(1990, 1998)]


def test_a_dropped_connection_is_tried_again(tmp_path, web):
    train = loaders(f"{web.url}/{write_embeddings(tmp_path / 'a').name}").train
    web.drops = 2
    assert rows(train) == list(range(40))
    assert not web.drops


def test_files_may_differ_in_precision(root):
    path = root / "img_emb/img_emb_2.npy"
    save(path, np.load(path).astype(">f4"))
    assert rows(loaders(root).train) == list(range(40))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("img_emb/img_emb_2.npy", lambda a: a[1:], r"img_emb_2\.npy has 29 rows.*_2\.\w+ has 30"),
        ("img_emb/img_emb_2.npy", lambda a: a[:, :2], r"img_emb_2\.npy has rows of 2 numbers"),
        ("img_emb/img_emb_2.npy", np.asfortranarray, r"img_emb_2\.npy.*Fortran"),
        ("img_emb/img_emb_2.npy", lambda a: a.astype(object), r"img_emb_2\.npy holds object"),
        ("img_emb/img_emb_10.npy", lambda a: a, r"order of .*_10\.npy and .*_2\.npy"),
        ("img_emb/img_emb_5.npy", lambda a: a, r"img_emb_5\.npy has no counterpart"),
    ],
)
@pytest.mark.parametrize("captions", [False, True])
def test_files_that_disagree_are_refused_by_name(root, captions, name, change, message):
    save(root / name, change(np.load(root / "img_emb/img_emb_2.npy")))
    with pytest.raises(UserError, match=message):
        loaders(root, captions)


def test_a_missing_empty_file_does_not_shift_the_captions(root):
    (root / "img_emb/img_emb_1.npy").unlink()
    with pytest.raises(UserError, match=r"img_emb_2\.npy would be paired with .*metadata_1"):
        loaders(root, True)


@pytest.mark.parametrize("name", ["img_emb/img_emb_2.npy", "metadata/metadata_2.parquet"])
@pytest.mark.parametrize("end", [0, 20, -5])
def test_cut_files_are_refused_by_name(root, name, end):
    (root / name).write_bytes((root / name).read_bytes()[:end])
    with pytest.raises(UserError, match=f"{name} is (cut short|not)"):
        loaders(root, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": "both"}, "either text_embeddings"),
        ({"text_embeddings": "nowhere"}, r"no \.npy file in .*nowhere"),
        ({"tokenizer": len}, "needs captions"),
        ({"captions": True, "caption_column": "n"}, "one of: caption"),
    ],
)
def test_bad_settings_are_refused(root, options, message):
    with pytest.raises(UserError, match=message):
        loaders(root, **options)
