"""Reads a settings file into text values, remembering the line of each key."""

from pathlib import Path

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from tune_headroom.config.errors import ConfigError, Problem, quote
from tune_headroom.units import MiB

_MOST_BYTES = MiB
_MOST_NODES = 200
_STANDARD_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _STANDARD_TAG + name
    for name in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp")
}


class YamlFile:
    """The `content` of a file. Scalars stay as they were typed, so YAML guesses no types."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: dict[tuple[str, ...], int] = {(): 1}
        source = self._read()
        try:
            self._refuse_bulk(source)
            root = YAML(typ="safe", pure=True).compose(source)
        except MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except ReaderError as error:
            raise self._error(f"is not text ({error.reason}); save it as UTF-8") from None
        except ConfigError:
            raise
        except (AssertionError, OverflowError, ValueError) as error:
            # ruamel's answer to an unknown %YAML version, or an escape such as "C:\\U12345678".
            raise self._error(f"is not valid YAML ({error}); check directives and quotes") from None
        self.content = None if root is None else self._convert(root, ())

    def place(self, problem: Problem) -> Problem:
        """The same problem, with this file and its line."""
        return Problem(problem.text, problem.keys, str(self._path), self._lines.get(problem.keys))

    def _error(self, text: str, line: int | None = None, keys: tuple[str, ...] = ()) -> ConfigError:
        return ConfigError(Problem(text, keys, str(self._path), line))

    def _syntax_error(self, error: MarkedYAMLError) -> ConfigError:
        mark = error.problem_mark or error.context_mark
        cause = error.problem
        if error.context and error.context_mark:
            cause = f"{error.context} from line {error.context_mark.line + 1}, {cause}"
        return self._error(
            f"is not valid YAML ({cause}); write `key: value` lines, with plain spaces "
            "(no tabs or no-break spaces) and with Windows paths in single quotes",
            mark.line + 1,
        )

    def _read(self) -> bytes:
        try:
            with self._path.open("rb") as file:
                source = file.read(_MOST_BYTES + 1)
        except OSError as error:
            raise self._error(f"cannot be read ({error.strerror}); check the path") from None
        if len(source) > _MOST_BYTES:
            raise self._error("is over 1 MiB, too large to be settings; check the path")
        return source

    def _refuse_bulk(self, source: bytes) -> None:
        """Count nodes as if aliases were expanded, and stop early, before anything is built."""
        count = 0
        anchored: dict[str | None, int] = {}
        unclosed: list[tuple[str | None, int]] = []
        for event in YAML(typ="safe", pure=True).parse(source):
            if isinstance(event, events.AliasEvent):
                count += anchored.get(event.anchor, 1)
            elif isinstance(event, events.ScalarEvent):
                count += 1
            elif isinstance(event, events.CollectionStartEvent):
                unclosed.append((event.anchor, count))
                anchored[event.anchor] = _MOST_NODES  # An alias inside it would never end.
                count += 1
            elif isinstance(event, events.CollectionEndEvent):
                anchor, before = unclosed.pop()
                anchored[anchor] = count - before
            if count > _MOST_NODES:
                raise self._error(
                    f"holds over {_MOST_NODES} keys and values, counting aliases in full; "
                    "keep only tune-headroom's settings in this file",
                    event.start_mark.line + 1,
                )

    def _convert(self, node: nodes.Node, keys: tuple[str, ...]) -> object:
        if node.tag not in _PLAIN_TAGS:
            text = f"the tag {quote(node.tag)} is not supported; write a plain value"
            raise self._error(text, node.start_mark.line + 1, keys)
        if isinstance(node, nodes.MappingNode):
            return self._convert_mapping(node, keys)
        if isinstance(node, nodes.SequenceNode):
            return [self._convert(item, keys) for item in node.value]
        return None if node.tag == _STANDARD_TAG + "null" else node.value

    def _convert_mapping(self, node: nodes.Node, keys: tuple[str, ...]) -> dict[str, object]:
        merged: dict[str, object] = {}
        own: dict[str, object] = {}
        lines: dict[tuple[str, ...], int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if key.tag == _STANDARD_TAG + "merge":
                for source in value.value if isinstance(value, nodes.SequenceNode) else [value]:
                    if not isinstance(source, nodes.MappingNode):
                        raise self._error("`<<` merges a section; write `<<: *name`", line, keys)
                    merged = self._convert_mapping(source, keys) | merged
                continue
            name = str(self._convert(key, keys))
            inner = (*keys, name)
            if name in own:
                text = f"is repeated, first set on line {lines[inner]}; keep only one"
                raise self._error(text, line, inner)
            lines[inner] = line
            own[name] = self._convert(value, inner)
        self._lines |= lines
        return merged | own
