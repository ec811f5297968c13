import hashlib
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from infra.errors import UserError
from tasks.data import prior_loaders
from tasks.precompute.config import EmbedConfig
from tasks.precompute.embeddings import EmbedPlan, write_embeddings
from tests.data.formats.support import pixels, png
from tests.precompute.support import embeddings, snapshot, write_images
from tests.support import hub_model

pytestmark = pytest.mark.usefixtures("without_ray")


def embed(source, dest, model, **settings):
    return write_embeddings(source, str(dest), EmbedPlan.of(EmbedConfig(model=model, **settings)))


def test_embeddings_equal_the_models_own_and_feed_the_prior_loader(clip, tmp_path):
    source = write_images(tmp_path / "in", ["a long caption", ["b", "bb"], "x", "y", "c"])
    for broken in ("2.png", "3.png"):
        (tmp_path / "in" / broken).write_bytes(b"oops")
    out = tmp_path / "out"
    metrics = embed(source, out, clip, shard_size=1, max_reject_rate=0.5).manifest.metrics
    assert (metrics["read"], metrics["kept"], metrics["rejected"]) == (6, 4, 2)
    embed(source, out, clip, shard_size=3, max_reject_rate=0.5)
    assert sorted(name for name in snapshot(out) if name[0] != "." and "/" in name) == [
        f"{folder}/{folder}_00000{n}.{suffix}"
        for folder, suffix in [("img_emb", "npy"), ("metadata", "parquet"), ("text_emb", "npy")]
        for n in range(2)
    ]

    captions = ["a long caption", "b", "bb", "c"]
    originals = np.stack([pixels(n) for n in (0, 1, 1, 4)]) / 255
    scaled = torch.tensor((originals - [0.48, 0.46, 0.41]) / [0.27, 0.26, 0.28]).permute(0, 3, 1, 2)
    tokens = transformers.AutoTokenizer.from_pretrained(clip)(captions, padding=True)
    with torch.no_grad():
        wanted = transformers.CLIPModel.from_pretrained(clip)(
            **tokens.convert_to_tensors("pt"), pixel_values=scaled.float()
        )
    assert embeddings(out, "img_emb").dtype == embeddings(out, "text_emb").dtype == np.float16
    everything = {"batch_size": 9, "train_fraction": 1, "eval_fraction": 0}
    loaders = prior_loaders(out / "img_emb", text_embeddings=out / "text_emb", **everything)
    ((images, texts),) = loaders.train
    torch.testing.assert_close(images, wanted.image_embeds, rtol=2**-11, atol=1e-5)
    torch.testing.assert_close(texts, wanted.text_embeds, rtol=2**-11, atol=1e-5)
    table = pq.read_table(out / "metadata").to_pydict()
    assert table["caption"] == captions
    assert table["id"] == [hashlib.sha256(png(n)).hexdigest()[:24] for n in (0, 1, 1, 4)]
    assert table["image_path"] == ["0.png", "1.png", "1.png", "4.png"]
    assert table["similarity"] == pytest.approx((images * texts).sum(1).tolist(), abs=2e-3)


def test_an_unfinished_output_is_refused_then_resumed(clip, tmp_path, without_ray):
    source, out = write_images(tmp_path / "in", list("abcde")), tmp_path / "out"
    without_ray.limit = 3
    with pytest.raises(KeyboardInterrupt):
        embed(source, out, clip, shard_size=1)
    with pytest.raises(UserError, match="has not finished"):
        prior_loaders(out / "img_emb", metadata=out / "metadata", batch_size=1)
    without_ray.limit = None
    assert embed(source, out, clip, shard_size=1).num_computed == 2
    embed(source, tmp_path / "whole", clip, shard_size=1)
    assert snapshot(out) == snapshot(tmp_path / "whole")
    (tmp_path / "in/0.png").write_bytes((tmp_path / "in/1.png").read_bytes())
    assert embed(source, out, clip, shard_size=1).num_computed == 1
    assert embed(source, out, clip, shard_size=1, fit="pad").num_computed == 5


def test_siglip_finds_the_captions_of_drawn_shapes(tmp_path):
    siglip, rows = str(hub_model("google/siglip-base-patch16-224")), []
    (source := tmp_path / "in").mkdir()
    for colour in ("red", "blue"):
        for shape, method in [("circle", "ellipse"), ("square", "rectangle")]:
            image = Image.new("RGBA", (72, 72))
            getattr(ImageDraw.Draw(image), method)((12, 12, 60, 60), colour)
            image.save(source / (name := f"{colour}-{shape}.png"))
            rows.append({"image_path": name, "caption": f"A {colour} {shape}"})
    (source / "captions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    embed(str(source), tmp_path / "out", siglip)
    images, texts = (embeddings(tmp_path / "out", name) for name in ("img_emb", "text_emb"))
    assert (images @ texts.T).argmax(1).tolist() == [0, 1, 2, 3]

    tokenizer = transformers.AutoTokenizer.from_pretrained(siglip)
    ids = tokenizer([rows[0]["caption"]], padding="max_length", return_tensors="pt")["input_ids"]
    with torch.no_grad():
        wanted = transformers.SiglipTextModel.from_pretrained(siglip)(ids).pooler_output[0]
    np.testing.assert_allclose(texts[0], wanted / wanted.norm(), atol=5e-4)
