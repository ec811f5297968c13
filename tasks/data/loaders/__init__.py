"""PyTorch loaders for other people's trainers. `tasks.data` exports what is public.

`text_to_image` streams WebDataset tars: `shards` finds them, `streams` orders their records,
`images` decodes those, and `datasets` joins these steps. `prior` reads precomputed embeddings
through `embedding_files` and `splits`. `latents` reads the output of `tessera latents`.
"""
