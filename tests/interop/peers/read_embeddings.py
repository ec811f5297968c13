"""Print the embeddings and captions from START to END, as embedding-reader gives them."""

import json
import sys

from embedding_reader import EmbeddingReader

root, start, end = sys.argv[1], *map(int, sys.argv[2:])
rows = {}
for name in ("img_emb", "text_emb"):
    reader = EmbeddingReader(
        f"{root}/{name}",
        file_format="parquet_npy",
        metadata_folder=f"{root}/metadata",
        meta_columns=["caption"],
    )
    batches = list(reader(batch_size=4, start=start, end=end, show_progress=False))
    rows[name] = [vectors.tolist() for vectors, _ in batches]
    rows["captions"] = [list(metadata["caption"]) for _, metadata in batches]
print(json.dumps(rows))
