"""Commands that precompute text latents and embeddings."""

import os
from typing import Annotated, Any

import typer

from flows.cli.common import JsonFlag, print_json
from infra.errors import UserError
from tasks.precompute.config import DEFAULT_EMBEDDER, EmbedConfig, LatentsConfig

app = typer.Typer()


def _option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar)


Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="The captioned images: a folder, file, glob or URL.")
]
Dest = Annotated[
    str, typer.Argument(metavar="DEST", help="A new folder or URL, or that of an earlier run.")
]
Subfolder = Annotated[str | None, _option("The model's folder inside its repository.", "DIR")]
CaptionColumn = Annotated[str | None, _option("The column with the caption.", "NAME")]
ImageColumn = Annotated[str | None, _option("The column with the image or its path.", "NAME")]
Template = Annotated[str | None, _option('A caption made of columns: "{colour} {title}".')]
RejectRate = Annotated[float, _option("Fail if a larger share of the samples is unusable.")]
SkipUnreachable = Annotated[
    bool, typer.Option("--skip-unreachable", help="Reject image URLs whose server keeps failing.")
]
Precision = Annotated[str, _option("Compute in float32 or bfloat16.")]
ShardSize = Annotated[int | None, _option("The most samples in a shard.", "N")]
Workers = Annotated[
    int | None, _option("Worker processes. By default, one a GPU, or one for four cores.", "N")
]
CacheDir = Annotated[str | None, _option("Keep downloaded models here.", "DIR")]
Offline = Annotated[bool, typer.Option("--offline", help="Download no model.")]


@app.command()
def latents(
    source: Source,
    dest: Dest,
    t5: Annotated[
        str | None, _option("A T5 model. Naming one encoder runs it alone.", "NAME")
    ] = None,
    clip: Annotated[str | None, _option("A CLIP model, or a pipeline with one.", "NAME")] = None,
    t5_subfolder: Subfolder = None,
    clip_subfolder: Subfolder = None,
    t5_length: Annotated[int, _option("Positions of T5.", "N")] = 512,
    clip_length: Annotated[int | None, _option("Positions of CLIP. By default, all.", "N")] = None,
    subdir: Annotated[
        list[str] | None, _option("Read only this subdirectory of MDS. May be repeated.", "DIR")
    ] = None,
    dtype: Annotated[str, _option("Store float16 or float32.")] = "float16",
    prefix: Annotated[str, _option("Put before the new columns' names, as in caption_.")] = "",
    zero_padding: Annotated[
        bool, typer.Option("--zero-padding", help="Store zeros as padding: faster and smaller.")
    ] = False,
    compression: Annotated[str, _option("zstd, zstd:LEVEL, gz, br, bz2, snappy or none.")] = "zstd",
    caption_column: CaptionColumn = None,
    image_column: ImageColumn = None,
    caption_template: Template = None,
    max_reject_rate: RejectRate = 0.1,
    skip_unreachable: SkipUnreachable = False,
    precision: Precision = "float32",
    shard_size: ShardSize = None,
    workers: Workers = None,
    cache_dir: CacheDir = None,
    offline: Offline = False,
    as_json: JsonFlag = False,
) -> None:
    """Add T5 and CLIP text latents to a dataset, as MDS. Run it again to resume."""
    settings = _settings(locals())
    settings["subdirs"] = tuple(settings.pop("subdir") or ())
    settings["compression"] = None if compression == "none" else compression
    _run("latents", source, dest, LatentsConfig(**settings), as_json)


@app.command()
def embed(
    source: Source,
    dest: Dest,
    model: Annotated[str, _option("A CLIP or SigLIP model.", "NAME")] = DEFAULT_EMBEDDER,
    subfolder: Subfolder = None,
    fit: Annotated[str, _option("Make images square by crop or pad.")] = "crop",
    background: Annotated[
        str, _option("Behind transparency and in padding.", "R,G,B")
    ] = "255,255,255",
    caption_column: CaptionColumn = None,
    image_column: ImageColumn = None,
    caption_template: Template = None,
    max_reject_rate: RejectRate = 0.1,
    skip_unreachable: SkipUnreachable = False,
    precision: Precision = "float32",
    shard_size: ShardSize = None,
    workers: Workers = None,
    cache_dir: CacheDir = None,
    offline: Offline = False,
    as_json: JsonFlag = False,
) -> None:
    """Write image and text embeddings in clip-retrieval's layout. Run it again to resume."""
    settings = _settings(locals())
    try:
        settings["background"] = tuple(map(int, background.split(",")))
    except ValueError:
        raise UserError(f"--background is {background}. Give numbers, as in 255,255,255.") from None
    _run("embed", source, dest, EmbedConfig(**settings), as_json)


def _settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a command's options, which have the names of its config's fields."""
    return {k: v for k, v in arguments.items() if k not in ("source", "dest", "as_json")}


def _run(name: str, source: str, dest: str, config: Any, as_json: bool) -> None:
    from infra.services.embedded import prefect_api

    if "pipe:" in source:  # Typed by the user, and the only source that this process reads.
        os.environ["TESSERA_ALLOW_PIPE"] = "1"
    with prefect_api():
        from flows import precompute

        result = getattr(precompute, name)(source, dest, config)
    if as_json:
        print_json(result)
    else:
        print(f"Output: {result['uri']}")
