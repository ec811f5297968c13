"""Commands that look at data and convert it."""

import typer

app = typer.Typer()
