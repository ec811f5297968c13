import json

import pytest
import torch

from models.errors import ModelError
from models.io.weights import StoredTensors, merge_indexes, piece_name, write_piece

WHOLE = torch.arange(24.0).view(4, 6)


def stored(folder, hosts):
    """WHOLE cut in quarters, of which each host writes those given."""
    shares = []
    for host, offsets in enumerate(hosts):
        parts = [((a, b), WHOLE[a : a + 2, b : b + 3]) for a, b in offsets]
        shares.append(write_piece({"w": (WHOLE.shape, parts)}, folder / piece_name("m", host)))
    (folder / "m.index.json").write_text(json.dumps(merge_indexes(shares)))
    return StoredTensors("m", folder.joinpath)


def test_any_box_is_read_from_only_the_files_that_hold_it(tmp_path):
    tensors = stored(tmp_path, [[(0, 0), (0, 3)], [(2, 0)], [(2, 3)]])
    (tmp_path / piece_name("m", 2)).rename(tmp_path / "away")
    assert torch.equal(tensors.read("w", (4, 6), (slice(1, 4), slice(1, 3))), WHOLE[1:4, 1:3])
    (tmp_path / "away").rename(tmp_path / piece_name("m", 2))
    assert torch.equal(tensors.read("w", (4, 6)), WHOLE)


def test_a_missing_part_or_another_shape_is_refused(tmp_path):
    tensors = stored(tmp_path, [[(0, 0), (0, 3)], [(2, 0)]])
    with pytest.raises(ModelError, match="do not add up"):
        tensors.read("w", (4, 6))
    with pytest.raises(ModelError, match=r"no w of shape \[4, 5\]"):
        tensors.read("w", (4, 5))
