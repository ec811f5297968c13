"""Commands that use a trained model."""

from pathlib import Path
from typing import Annotated

import typer

from flows.cli.common import JsonFlag, print_json
from infra.errors import UserError

app = typer.Typer()

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="models:/NAME@champion, models:/NAME/3, a bundle or a checkpoint."
    ),
]


@app.command()
def generate(
    model: ModelArgument,
    prompts: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]...")] = None,
    prompt_file: Annotated[
        str | None, typer.Option("--prompts", metavar="FILE", help="A prompt on each line.")
    ] = None,
    n: Annotated[int, typer.Option("-n", min=1, help="Pictures for each prompt.")] = 1,
    seed: Annotated[int, typer.Option(help="Another seed gives other pictures.")] = 0,
    guidance: Annotated[float | None, typer.Option(help="1 is none; more is stricter.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Below 1 is less varied.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Draw among this many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Draw among this much probability.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Pictures drawn at once.")] = 32,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the pictures.")] = Path("samples"),
    as_json: JsonFlag = False,
) -> None:
    """Draw pictures. Sampling settings default to those that the model was registered with."""
    from infra.progress import progress_bar
    from tasks.gallery import Gallery
    from tasks.prompts import read_prompts
    from tasks.stored_models import find_model

    prompts = [*(prompts or []), *(read_prompts(prompt_file) if prompt_file else [])]
    if not prompts:
        raise UserError("There is nothing to draw. Give a PROMPT, or --prompts FILE.")
    stored = find_model(model)
    bundle, gallery = stored.open(device), Gallery(out, stored.uri)
    group_size = max(1, batch_size // n)
    with progress_bar("Drawing") as progress:
        for start in range(0, len(prompts), group_size):
            progress(start * n, len(prompts) * n)
            group = prompts[start : start + group_size]
            images = bundle.generate(
                group,
                n,
                seed=seed,
                guidance=guidance,
                temperature=temperature,
                top_k=top_k,
                top_p=top_p,
                batch_size=batch_size,
            )
            for place, prompt in enumerate(group):
                gallery.add(prompt, images[place * n : (place + 1) * n], seed)
    sheet = gallery.write_sheet()
    if as_json:
        print_json({"out": str(out), "sheet": sheet.name, "images": gallery.rows})
    else:
        print(f"Drew {len(gallery.rows)} into {out}. See them together in {sheet}")
