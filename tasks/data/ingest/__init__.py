"""From a source to shards, at a cost in proportion to what has changed since the last run.

Start at `sharding`, which takes an image through these steps in order:

1. `reading` lists the source, and gives the image one of the `rows` of the `ledger`, which is the
   run's scratch database. A row of a large table that the last run read is passed over.
2. `scans` looks in the source's `history` for what need not be done again.
3. A `worker` has the file read and fitted by `decoding`, and adds it to a tar.
4. `leaders` puts the image on the same side of the held-out split as its copies, and `split`
   says which side that is.
5. `samples` merges the rows that name it, and `dataset_counts` counts it.
6. `output` writes the index that lists it with its captions, and then the manifest.
"""
