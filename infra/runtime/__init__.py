"""Processes: our children, Ray, and the settings that they start with."""

from collections.abc import Callable
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
MakeWorker = Callable[[], Callable[[Item], Result]]
"""Called once in each process, to make the function that is then called for each item."""
