"""Walks a JSON file of any size, holding one row at a time and knowing its line."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

_SPACE = re.compile(r"[\s\ufeff]*")
_NUMBER_TAIL = re.compile(r"[0-9.eE+-]*")
DECODER = json.JSONDecoder(strict=False)  # People type tabs inside strings.


class JsonError(ValueError):
    """The file cannot be read beyond this line."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class JsonStream:
    """Callers descend with `items` and `keys`, and take each value with `value` or `skip`."""

    def __init__(self, text: IO[str], limit: int, piece: int = 2**16) -> None:
        self._text, self._limit, self._piece = text, limit, piece
        self._buffer, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            assert space is not None
            self._advance(space.end())
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise JsonError(self.line, "it is nested too deeply") from None
            except ValueError as error:
                if self._read_more():
                    continue
                raise JsonError(self.line, getattr(error, "msg", str(error))) from None
            # A number at the end of the buffer may go on in the next piece.
            if not (_NUMBER_TAIL.fullmatch(self._buffer, end) and self._read_more()):
                self._advance(end)
                return value

    def skip(self) -> None:
        if self.peek() == "[":
            for _ in self.items():
                self.value()
        else:
            self.value()

    def items(self) -> Iterator[int]:
        """Stops before each value of an array, and gives its line."""
        return self._sequence("[", "]")

    def keys(self) -> Iterator[str]:
        """Stops before each value of an object, and gives its key."""
        for _ in self._sequence("{", "}"):
            if self.peek() != '"':
                raise JsonError(self.line, "a key must be in double quotes")
            key = self.value()
            self._expect(":")
            self.peek()
            yield key

    def _sequence(self, opening: str, closing: str) -> Iterator[int]:
        self._expect(opening)
        while self.peek() != closing:
            yield self.line
            if self.peek() != closing:
                self._expect(",")
        self._expect(closing)

    def _expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            problem = f"{found!r} stands where {character!r} should" if found else "it ends early"
            raise JsonError(self.line, problem)
        self._at += 1

    def _advance(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > self._limit:
            raise JsonError(self.line, "a value is malformed or over data.max_record_bytes")
        if piece := self._text.read(max(self._piece, held)):
            self._buffer, self._at = self._buffer[self._at :] + piece, 0
        return bool(piece)
