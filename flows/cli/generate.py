"""Commands that use a trained model."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from flows.cli.common import JsonFlag, ModelArgument, print_json
from tasks.inference import Task

app = typer.Typer()

Images = Annotated[list[str] | None, typer.Argument(metavar="[IMAGE]...")]
PromptFile = Annotated[
    str | None,
    typer.Option(
        "--prompts", metavar="FILE", help="A query on each line, with tabs between fields."
    ),
]
WithId = Annotated[bool, typer.Option("--with-id", help="Every line begins with an id.")]
Interactive = Annotated[
    bool, typer.Option("--interactive", "-i", help="Answer lines as they are typed.")
]
Count = Annotated[int, typer.Option("-n", min=1, help="Images for each query.")]
Seed = Annotated[int, typer.Option(help="Another seed gives other images.")]
BestOf = Annotated[
    int | None, typer.Option(min=1, help="Draw this many, and keep the -n that score highest.")
]
Edges = Annotated[
    str | None, typer.Option(metavar="IMAGE", help="Follow this image's edges, or this drawing.")
]
NegativePrompt = Annotated[str | None, typer.Option(metavar="TEXT", help="Steer away from this.")]
StartImage = Annotated[
    str | None, typer.Option("--image", metavar="IMAGE", help="Start from this image.")
]
Mask = Annotated[
    str | None, typer.Option(metavar="IMAGE", help="Change --image only where this is white.")
]
Strength = Annotated[
    float | None,
    typer.Option(help="How much noise hides --image, up to 1. By default 0.6, or 1 with --mask."),
]
Mode = Annotated[
    Literal["double", "low-level"],
    typer.Option(help="To twice the model's size, or from half its size to its size."),
]
Guidance = Annotated[float | None, typer.Option(help="1 is none; more is stricter.")]
Temperature = Annotated[float | None, typer.Option(help="Below 1 is less varied.")]
TopK = Annotated[int | None, typer.Option(help="Draw among this many tokens.")]
TopP = Annotated[float | None, typer.Option(help="Draw among this much probability.")]
Steps = Annotated[int | None, typer.Option(help="A flow model's steps from noise to an image.")]
BatchSize = Annotated[int, typer.Option(min=1, help="Images taken at once.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or xla.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="For the images.")]
OptionalOut = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Also write a listing and a sheet here.")
]


@app.command()
def generate(
    model: ModelArgument,
    prompts: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]...")] = None,
    prompt_file: PromptFile = None,
    with_id: WithId = False,
    interactive: Interactive = False,
    n: Count = 1,
    seed: Seed = 0,
    best_of: BestOf = None,
    edges: Edges = None,
    negative_prompt: NegativePrompt = None,
    image: StartImage = None,
    mask: Mask = None,
    strength: Strength = None,
    guidance: Guidance = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    steps: Steps = None,
    batch_size: BatchSize = 32,
    device: Device = "auto",
    out: Out = Path("samples"),
    as_json: JsonFlag = False,
) -> None:
    """Draw images. Sampling settings default to those that the model was registered with."""
    _answer("generate", [(prompt, []) for prompt in prompts or []], **locals())


@app.command()
def caption(
    model: ModelArgument,
    images: Images = None,
    prompt_file: PromptFile = None,
    with_id: WithId = False,
    interactive: Interactive = False,
    batch_size: BatchSize = 32,
    device: Device = "auto",
    out: OptionalOut = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a caption for each image."""
    _answer("caption", [("", [image]) for image in images or []], **locals())


@app.command()
def rank(
    model: ModelArgument,
    text: Annotated[str, typer.Argument(metavar="[TEXT]")] = "",
    images: Images = None,
    prompt_file: PromptFile = None,
    with_id: WithId = False,
    interactive: Interactive = False,
    batch_size: BatchSize = 32,
    device: Device = "auto",
    out: OptionalOut = None,
    as_json: JsonFlag = False,
) -> None:
    """Score how well each image fits a text. Higher is better."""
    _answer("rank", [(text, images)] if images else [], **locals())


@app.command()
def upscale(
    model: ModelArgument,
    images: Images = None,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="What the images show.")] = "",
    mode: Mode = "double",
    prompt_file: PromptFile = None,
    with_id: WithId = False,
    interactive: Interactive = False,
    n: Count = 1,
    seed: Seed = 0,
    guidance: Guidance = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    steps: Steps = None,
    batch_size: BatchSize = 32,
    device: Device = "auto",
    out: Out = Path("samples"),
    as_json: JsonFlag = False,
) -> None:
    """Draw images again with more detail."""
    _answer("upscale", [(prompt, [image]) for image in images or []], **locals())


@app.command()
def batch(
    model: ModelArgument,
    prompts: Annotated[str, typer.Argument(metavar="FILE", help="A query on each line.")],
    out: Annotated[str, typer.Argument(metavar="DEST", help="A folder or URL.")],
    task: Annotated[Task, typer.Option(help="For every line.")] = "generate",
    with_id: WithId = False,
    n: Count = 1,
    seed: Seed = 0,
    best_of: BestOf = None,
    edges: Edges = None,
    negative_prompt: NegativePrompt = None,
    image: StartImage = None,
    mask: Mask = None,
    strength: Strength = None,
    mode: Mode = "double",
    guidance: Guidance = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    steps: Steps = None,
    batch_size: BatchSize = 32,
    part_size: Annotated[int, typer.Option(min=1, help="Lines saved together.")] = 128,
    as_json: JsonFlag = False,
) -> None:
    """Answer a large file of queries in parallel. Run it again to resume."""
    parameters = {name: value for name, value in locals().items() if name != "as_json"}
    from infra import storage
    from infra.services.embedded import prefect_api
    from tasks.inference.predictions import Request

    Request(task, n, best_of=best_of)  # Refuses bad counts before Prefect takes seconds to start.
    with prefect_api():
        from flows.batch import batch as flow

        parameters["prompts"] = storage.absolute(prompts)  # It is never taken as typed lines.
        result = flow(**parameters)
    if as_json:
        print_json(result)
    else:
        print(f"The answers are listed in {result['uri']}/manifest.jsonl")


def _answer(task: Any, typed: list[tuple[str, list[str]]], /, **options: Any) -> None:
    from flows.cli.query_commands import run

    run(task, typed, options)
