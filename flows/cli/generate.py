"""The commands that use a trained model. Their settings are those of `GenerateRequest`."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from flows.cli.common import JsonFlag, ModelArgument, print_json
from models.request import SETTINGS, GenerateRequest, Setting, Task, settings_of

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
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N, mps or xla.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="For the images.")]
OptionalOut = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Also write a listing and a sheet here.")
]


def _command(settings: Iterable[Setting]) -> Callable[[Any], Any]:
    """Register a command, with an option for each setting in place of its `**settings`."""

    def register(function: Any) -> Any:
        *own, _ = inspect.signature(function).parameters.values()
        function.__signature__ = inspect.Signature([*own, *map(_option, settings)])
        return app.command()(function)

    return register


def _option(setting: Setting) -> inspect.Parameter:
    option = typer.Option(
        setting.flag,
        help=setting.help,
        metavar="IMAGE" if setting.is_image else None,
        rich_help_panel="Settings",
    )
    value_type = str | None if setting.is_image else setting.type
    return inspect.Parameter(
        setting.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=setting.default,
        annotation=Annotated[value_type, option],
    )


@_command(settings_of("generate"))
def generate(
    model: ModelArgument,
    prompts: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]...")] = None,
    prompt_file: PromptFile = None,
    with_id: WithId = False,
    interactive: Interactive = False,
    device: Device = "auto",
    out: Out = Path("samples"),
    as_json: JsonFlag = False,
    **settings: Any,
) -> None:
    """Draw images. Sampling settings default to those that the model was registered with."""
    _answer("generate", [(prompt, []) for prompt in prompts or []], locals())


@_command(settings_of("caption"))
def caption(
    model: ModelArgument,
    images: Images = None,
    prompt_file: PromptFile = None,
    with_id: WithId = False,
    interactive: Interactive = False,
    device: Device = "auto",
    out: OptionalOut = None,
    as_json: JsonFlag = False,
    **settings: Any,
) -> None:
    """Write a caption for each image."""
    _answer("caption", [("", [image]) for image in images or []], locals())


@_command(settings_of("rank"))
def rank(
    model: ModelArgument,
    text: Annotated[str, typer.Argument(metavar="[TEXT]")] = "",
    images: Images = None,
    prompt_file: PromptFile = None,
    with_id: WithId = False,
    interactive: Interactive = False,
    device: Device = "auto",
    out: OptionalOut = None,
    as_json: JsonFlag = False,
    **settings: Any,
) -> None:
    """Score how well each image fits a text. Higher is better."""
    _answer("rank", [(text, images)] if images else [], locals())


@_command(settings_of("upscale"))
def upscale(
    model: ModelArgument,
    images: Images = None,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="What the images show.")] = "",
    prompt_file: PromptFile = None,
    with_id: WithId = False,
    interactive: Interactive = False,
    device: Device = "auto",
    out: Out = Path("samples"),
    as_json: JsonFlag = False,
    **settings: Any,
) -> None:
    """Draw images again with more detail."""
    _answer("upscale", [(prompt, [image]) for image in images or []], locals())


@app.command()
def repeat(
    model: ModelArgument,
    files: Annotated[list[str] | None, typer.Argument(metavar="PNG...")] = None,
    device: Device = "auto",
    out: Out = Path("samples"),
    as_json: JsonFlag = False,
) -> None:
    """Draw saved images again, from what they record. An alias stands for all of its versions."""
    from flows.cli import query_commands

    query_commands.repeat(model, files or [], device, out, as_json)


@_command(SETTINGS.values())
def batch(
    model: ModelArgument,
    prompts: Annotated[str, typer.Argument(metavar="FILE", help="A query on each line.")],
    out: Annotated[str, typer.Argument(metavar="DEST", help="A folder or URL.")],
    task: Annotated[Task, typer.Option(help="For every line.")] = "generate",
    with_id: WithId = False,
    part_size: Annotated[int, typer.Option(min=1, help="Lines saved together.")] = 128,
    as_json: JsonFlag = False,
    **settings: Any,
) -> None:
    """Answer a large file of queries in parallel. Run it again to resume."""
    from infra import storage
    from infra.services.embedded import prefect_api

    GenerateRequest(task, **settings)  # This refuses a mistake before Prefect takes time to start.
    file = storage.absolute(prompts)  # The flow never takes such a path for typed lines.
    with prefect_api():
        from flows.batch import batch as flow

        result = flow(model, file, out, task, with_id=with_id, part_size=part_size, **settings)
    if as_json:
        print_json(result)
    else:
        print(f"The answers are listed in {result['uri']}/manifest.jsonl")


def _answer(task: Task, typed: list[tuple[str, list[str]]], options: dict[str, Any]) -> None:
    """Run a command, given the text and images of each typed query and all of its parameters."""
    request = GenerateRequest(task, **options["settings"])
    from flows.cli.query_commands import run

    run(request, typed, options)
