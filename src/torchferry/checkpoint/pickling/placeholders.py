"""Reading a file's structure without running any code: each name that needs `allow=` gets a stand-in."""

from __future__ import annotations

from typing import Any

from torchferry.checkpoint.pickling.allowlist import AllowedNames


class Placeholder(dict[Any, Any]):
    """Replaces an instance of a class, or a function's result. It holds what the file gave it."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Placeholder:
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.update(enumerate(args))

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {"state": state})

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def extend(self, items: list[Any]) -> None:
        self.update(enumerate(items, len(self)))


class PlaceholderNames(AllowedNames):
    def __init__(self) -> None:
        super().__init__(())
        self.unknown: dict[str, type] = {}

    def substitute(self, name: str) -> Any:
        return self.unknown.setdefault(name, type(name.rpartition(".")[2], (Placeholder,), {}))
