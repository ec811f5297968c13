"""Print each folder's samples as the official reader gives them, with bytes and pixels hashed."""

import decimal
import hashlib
import json
import sys
import tempfile
from pathlib import Path

from streaming import StreamingDataset


def hashed(value):
    if isinstance(value, set | decimal.Decimal):
        return str(value)
    return hashlib.sha256(value if isinstance(value, bytes) else value.tobytes()).hexdigest()


datasets = []
for folder in sys.argv[1:]:
    with tempfile.TemporaryDirectory() as cache:
        # The pickled column is one that write_mds.py made a moment ago.
        options = {"batch_size": 1, "allow_unsafe_types": True}
        shards = json.loads(Path(folder, "index.json").read_text())["shards"]
        if all("sha256" in shard["hashes"] for shard in shards):
            options["validate_hash"] = "sha256"
        dataset = StreamingDataset(remote=folder, local=cache, **options)
        datasets.append([dataset[n] for n in range(len(dataset))])
print(json.dumps(datasets, default=hashed))
