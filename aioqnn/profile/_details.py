"""What the compiler knows of each op beside its name and type, such as its shapes and module.

These details are kept as JSON text until a profile is read, so that a load pays next to nothing for
them.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

VERSION = 1
_OPS_IN_A_LINE = 128  # spans read a line at a time, between the loop's other work

Shapes = tuple[tuple[int, ...], ...]


class Detail(NamedTuple):
    module: str | None = None
    input_shapes: Shapes | None = None
    output_shapes: Shapes | None = None
    dtype: str | None = None  # of the first output
    readers: tuple[str, ...] | None = None  # the nodes that read its outputs
    inserted: bool = False  # it stands for no node of the user's


NO_DETAIL = Detail()


class Details:
    """A lookup from a QNN node's name to what the compiler recorded about that op.

    That is the op's PyTorch module, its shapes and dtype, the nodes that read its outputs, and
    whether the compiler added it. The lookup is made from `text`, lines of JSON that are parsed on
    first use. Damaged lines are skipped.
    """

    def __init__(self, text: str = "") -> None:
        self.text = text
        self._read: dict[str, Detail] = {}
        self._at = 0

    @classmethod
    def of(cls, details: Mapping[str, Detail]) -> "Details":
        pairs = list(details.items())
        lines = (
            {"version": VERSION, "ops": dict(pairs[at : at + _OPS_IN_A_LINE])}
            for at in range(0, len(pairs), _OPS_IN_A_LINE)
        )
        return cls("\n".join(json.dumps(line, separators=(",", ":")) for line in lines))

    def reading(self) -> Iterator[None]:
        """Parse the lines of JSON that describe the ops, as far as they have not been parsed yet.

        The results are stored in this object, for `get` to return. This generator yields None after
        each line, so that the event loop can run.
        """
        while (start := self._at) < len(self.text):
            end = self.text.find("\n", start) + 1 or len(self.text)
            self._read.update(_read_line(self.text[start:end]))
            self._at = end
            yield

    def get(self, node: str) -> Detail:
        if self._at < len(self.text):
            for _ in self.reading():
                pass
        return self._read.get(node, NO_DETAIL)


class OpTable(dict[str, tuple[str, str | None]]):
    """A dict from a QNN node's name to the model's own name for that node and its op type.

    The op type is None if it is unknown. Its `details` attribute has each op's shapes, dtype and
    module. Two parts of a model may each have a node of one name, so its `parts` attribute has a
    separate table for each part.
    """

    def __init__(
        self,
        names: Mapping[str, tuple[str, str | None]],
        details: Details | None = None,
        parts: Mapping[str, "OpTable"] | None = None,
    ) -> None:
        super().__init__(names)
        self.details, self.parts = details or Details(), parts or {}


def table_of(names: Mapping[str, tuple[str, str | None]]) -> OpTable:
    return names if isinstance(names, OpTable) else OpTable(names)


def table_of_parts(parts: Mapping[str, Mapping[str, tuple[str, str | None]]]) -> OpTable:
    """Merge the op tables of a model's parts into one table, which also keeps each part's own.

    An op table maps a QNN node's name to the model's own name for it and its op type. `parts` is
    keyed by the name that each part has in a profile's events.
    """
    every = {node: known for names in parts.values() for node, known in names.items()}
    return OpTable(every, parts={part: table_of(names) for part, names in parts.items()})


def _read_line(line: str) -> dict[str, Detail]:
    try:
        saved = json.loads(line)
        if saved["version"] == VERSION:
            return {node: _detail(*fields) for node, fields in saved["ops"].items()}
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        pass
    return {}


def _detail(
    module: Any, inputs: Any, outputs: Any, dtype: Any, readers: Any, inserted: Any, *_: Any
) -> Detail:
    def shapes(saved: Any) -> Shapes | None:
        return None if saved is None else tuple(tuple(map(int, shape)) for shape in saved)

    return Detail(
        str(module) if module else None,
        shapes(inputs),
        shapes(outputs),
        str(dtype) if dtype else None,
        None if readers is None else tuple(map(str, readers)),
        bool(inserted),
    )
