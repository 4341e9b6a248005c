"""What an action looks like, and which values the server allows for its fields."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import Any

from envs.errors import BadInput, unknown
from envs.remote.detect import http_dialect
from envs.remote.detect.probe import JUNK, Outcome, Prober
from envs.remote.dialects import prose
from envs.remote.dialects.http import HttpDialect
from envs.remote.dialects.link import Explained, Start
from envs.remote.dialects.pages import Pages
from envs.remote.dialects.paths import as_dict, as_list, dotted, fields_of, leaves
from envs.remote.dialects.prompt import SHELL
from envs.remote.dialects.replies import ID_KEYS, Reading
from envs.remote.dialects.schema import (
    Schema,
    branches,
    from_description,
    from_examples,
    has_fields,
    is_word,
    limit_field,
    require_choice,
    top_fields,
    without,
)
from envs.remote.dialects.websocket import WebSocketDialect
from envs.remote.findings import ActionSpace, Move
from envs.remote.legal import LegalSource, is_free_text, named_sources, possible_sources
from envs.remote.net.transport import decode
from envs.remote.options import RemoteOptions
from envs.remote.starts import Starts
from envs.remote.task_list import about_actions, read_task_list

_MOST_FIELDS = 4
_BARE_OBJECTS = ({"type": "object"}, {"type": "array", "items": {"type": "object"}})
_OFFERS = re.compile(r"(?i)(command|verb|action|tool)s\b")
_LISTS_MOVES = re.compile(r"((valid|available|allowed|supported)_)?(actions|action_types|action_space)")
_COMPLAINT = re.compile(
    r"(?i)\b(invalid|unknown|unrecogni[sz]ed|unsupported|illegal|not (a )?(valid|allowed)|must be)\b"
)


def find_schema(prober: Prober, pages: Pages, starts: Starts, first: Reading, options: RemoteOptions) -> ActionSpace:
    examples = [options.example_action] if isinstance(options.example_action, dict) else options.example_action or []
    schema, source = _published_schema(prober, pages, starts, first)
    if options.action_schema:
        schema, source = from_description(options.action_schema), "option"
        if schema is None:
            raise BadInput('`action_schema` has no fields, or too many. Try {"move": ["left", "right"], "n": "int"}.')
    elif examples:
        schema, source = _with_details(from_examples(examples), schema or {}, examples), "option"
    if schema and not options.action_schema:
        require_choice(schema)
    if not examples and len(names := list(top_fields(schema or {}))) == 1 and is_free_text(schema or {}, names[0]):
        quoted = rf"""\b{re.escape(names[0])}"?[=:] ?"([^"<\n]+)\""""
        examples = [{names[0]: text} for text in re.findall(quoted, (schema or {}).get("description", ""))[:8]]
    return ActionSpace(schema, source, examples)


def _published_schema(prober: Prober, pages: Pages, starts: Starts, first: Reading) -> tuple[Schema | None, str | None]:
    dialect = prober.dialect
    published = _published(pages.schema.get("action") or pages.schema.get("action_schema"))
    tools = None
    if isinstance(dialect, WebSocketDialect) and not pages.card:
        fields = as_dict(as_dict(published).get("properties"))
        if published is None or {"tool_name", "arguments"} <= fields.keys() or fields.keys() == {"type"}:
            tools = prober.steadily(lambda: dialect.list_tools(starts.probing(0)))
    documented = http_dialect.documented_action(dialect) if isinstance(dialect, HttpDialect) else None
    listed = read_task_list(pages.tasks).tasks
    tasks = [task for name, task in listed.items() if name in (starts.task_list.tasks or listed)][:50]
    given = [about_actions(as_dict(pages.tasks)), *((task.action_schema, task.example) for task in tasks)]
    samples = [example for _, example in given if as_dict(example)]
    kinds = list({str(one): one for schema, _ in given for one in branches(_published(schema) or {}) if one}.values())
    by_task = {"anyOf": kinds} if len(kinds) > 1 else kinds[0] if kinds else from_examples(samples) if samples else None
    candidates = {
        "tools": tools,
        "/schema": published,
        "dialect": dialect.conventions.action,
        "/openapi.json": documented,
        "/tasks": by_task,
        "observation": _published(first.find(("action_schema",))[1]),
    }
    schema, source = next(((schema, source) for source, schema in candidates.items() if schema), (None, None))
    return schema and _with_details(schema, by_task or {}, []), source


def _with_details(schema: Schema, fuller: Schema, examples: list[Move]) -> Schema:
    """Gives an open field the values, bounds or parts that `fuller` has for it, if the `examples` keep to them."""
    schema, others = copy.deepcopy(schema), top_fields(fuller)
    for name, field in schema.get("properties", {}).items():
        alike = [] if field.keys() & {"enum", "anyOf", "properties"} else others.get(name, [])
        values = [value for other in alike for value in other.get("enum", [None])]
        if values and None not in values and all(example[name] in values for example in examples):
            limit_field(schema, name, list(dict.fromkeys(values)))
        if len(alike) == 1 and alike[0].get("type") == field.get("type") and (examples or field == {"type": "object"}):
            field |= alike[0]
    return schema


def _published(description: Any) -> Schema | None:
    schema = from_description(decode(description) if isinstance(description, str) else description)
    schema = schema and without(schema, {"metadata", *ID_KEYS[:2]})
    return schema if schema and has_fields(schema) else None


def bind_lists(actions: ActionSpace, given: str | None, first: Reading, later: list[Reading] | None = None) -> None:
    """Binds the list that `legal_field` names, or else those whose names say that they hold the legal moves.

    By the time that there are `later` replies, the lists of the `first` have been probed, and are left as they are.
    """
    schema, (name, _, path) = actions.schema or {}, (part.strip() for part in (given or "").rpartition("="))
    if given is None:
        settled = {source.path for source, _ in possible_sources(first, schema) if later is not None}
        for reading in later or [first]:
            actions.legal += named_sources(reading, schema, actions.legal, settled)
    elif name and name not in top_fields(schema):
        raise BadInput(f"`legal_field` matches nothing. {unknown('field of the action', name, top_fields(schema))}")
    elif given.lower() != "none":
        found = (source for one in (first, *(later or ())) for source, _ in possible_sources(one, schema, path))
        actions.legal = [source for source in found if source.field == (name or source.field)][:1]
        if later is not None and not actions.legal:
            raise BadInput(f"`legal_field` matches nothing: no reply had a list at {path!r}. Check its spelling.")


class ValueFinder:
    """Tries values of one field at a time on the first step of an episode, and reads what the server says."""

    def __init__(self, prober: Prober, actions: ActionSpace, start: Start, first: Reading, last: Start) -> None:
        """`last` starts another problem, as unlike the first as can be."""
        self._prober, self._actions, self._start, self._first, self._last = prober, actions, start, first, last

    def _try(self, name: str, value: Any) -> Outcome:
        return self._prober.play(self._start, [self._actions.plain(self._first, values={name: value})])[0]

    def _unlisted_elsewhere(self, name: str, junk: Any, values: list[Any]) -> list[Any]:
        """A refusal may list only what its own problem allows. These are the other values that the last one lists."""
        other = ValueFinder(self._prober, self._actions, self._last, self._prober.seen(self._last), self._last)
        said = other._said(other._try(name, junk)).replace(str(junk), "")
        lists: list[Any] = [*map(prose.as_typed, prose.possible_values(said)[:2]), prose.stated_span(said) or []]
        return [value for value in next((one for one in lists if values[0] in one), [])[:512] if value not in values]

    def _said(self, seen: Outcome) -> str:
        """The server's objection to an action. Empty if it made none."""
        if not isinstance(seen, Reading):
            return (seen.said if isinstance(seen, Explained) else "") or str(seen)
        known = {line for _, value in leaves(self._first.raw) for line in str(value).splitlines()}
        texts = (value.splitlines() for _, value in leaves(seen.raw) if isinstance(value, str))
        news = list(filter(None, ("\n".join(line for line in text if line not in known) for text in texts)))
        objections = [text for text in news if _COMPLAINT.search(text)]
        return ". ".join(objections or (news or ["error"]) * seen.error)

    def confirm_lists(self) -> None:
        """Unbinds a named list whose values are refused, and binds others that the server is seen to enforce."""
        actions = self._actions
        for source in list(actions.legal):
            listed = source.read(self._first)[:3]
            if listed and not any(isinstance(self._try(source.field, value), Reading) for value in listed):
                actions.legal.remove(source)
                if not isinstance(self._prober.play(self._start, [actions.plain(self._first)])[0], Reading):
                    actions.legal.append(source)  # Something else is what it refuses.
        for source, sure in list(possible_sources(self._first, actions.schema or {}))[: 2 * _MOST_FIELDS]:
            unused = all(source.field != one.field and source.path != one.path for one in actions.legal)
            if unused and (not sure or is_free_text(actions.schema or {}, source.field)) and self._enforced(source):
                actions.legal.append(source)

    def _enforced(self, source: LegalSource) -> bool:
        listed, field = source.read(self._first), top_fields(self._actions.schema or {})[source.field][0]
        bounded = range(int(field.get("minimum", 0)), int(field.get("maximum", -1)) + 1)[:64]
        others = [value for value in field.get("enum") or bounded if value not in listed][:2]
        if listed and not others and "enum" not in field and not bounded:
            # `cat` in a list of commands does not mean that `cat notes.txt` is refused.
            others = [JUNK, f"{listed[0]} {JUNK}"] if source.kind is str else [max(listed) + 1]
        if not others or not all(self._said(self._try(source.field, value)) for value in others):
            return False
        return not any(self._said(self._try(source.field, value)) for value in listed[:4])

    def find_values(self, documents: list[str]) -> None:
        """Makes an enum of each field whose values a refusal lists, or a document lists and the server keeps to."""
        schema = self._actions.schema or {}
        required = {name for branch in branches(schema) for name in branch.get("required", ())}
        fields = {name: alike[0] for name, alike in top_fields(schema).items() if "enum" not in alike[0]}
        names = [name for name in fields if name in required or prose.names_a_choice(name)]
        names = [name for name in names if all(source.field != name for source in self._actions.legal)]
        for name in sorted(names, key=lambda name: not prose.names_a_choice(name))[:_MOST_FIELDS]:
            if fields[name].get("type") == "string":
                self._find_words(name, [fields[name].get("description", ""), *documents])
            elif fields[name].get("type") == "integer" and "maximum" not in fields[name]:
                self._find_numbers(name)
        require_choice(schema)

    def _find_words(self, name: str, documents: list[str]) -> None:
        if not (said := self._said(self._try(name, JUNK))):
            return
        given = list(dict.fromkeys(one[name] for one in self._actions.examples if isinstance(one.get(name), str)))
        for values, place in self._lists(name, said, documents, given):

            def objects(value: str, values: list[str] = values, place: str = place) -> bool:
                again = self._said(self._try(name, value))
                # A listed value may be turned down for another reason, such as a missing argument.
                return values in prose.possible_values(again) if place == "a refusal" else bool(again)

            if any(map(objects, values[:3])):
                continue
            if set(given) <= set(values) and objects(f"{values[0]} {JUNK}"):
                more = self._unlisted_elsewhere(name, JUNK, values) if place == "a refusal" else []
                if not more or prose.names_a_choice(name):
                    limit_field(self._actions.schema or {}, name, values + more)
                    self._actions.learned[name] = place
                return
            if place == "a refusal" and prose.announces_values(said):  # They are verbs, which take arguments.
                for field in top_fields(self._actions.schema or {})[name]:
                    field["description"] = f"Begins with one of: {', '.join(values)}. {field.get('description', '')}"
                return

    def _lists(self, name: str, said: str, documents: list[str], given: list[str]) -> Iterator[tuple[list[str], str]]:
        # Where several fields are faulted at once, each fault begins with its field's name.
        own = re.search(rf"(?:^|[; .]){re.escape(name)}: ([^;]*)", said)
        yield from ((one, "a refusal") for one in prose.possible_values(own[1] if own else said)[:2] if JUNK not in one)
        for text in documents:
            for values in prose.possible_values(text)[:2] if not prose.is_open_ended(text) else ():
                yield values, "a description"
        if len(given) > 1 and all(map(is_word, given)) and prose.names_a_choice(name):
            yield given, "the examples"

    def _find_numbers(self, name: str) -> None:
        said = self._said(self._try(name, 99_999)).replace("99999", "")
        listed = next((values for values in map(prose.as_typed, prose.possible_values(said)) if len(values) > 2), [])
        span = prose.stated_span(said)
        values = listed if listed and isinstance(listed[0], int) else [span[0], span[-1]] if span else []
        if not values or any(self._said(self._try(name, value)) for value in (values[0], values[-1])):
            return
        if self._unlisted_elsewhere(name, 99_999, listed or list((span or range(0))[:512]) or values):
            return
        if values is listed:
            limit_field(self._actions.schema or {}, name, values)
        for field in top_fields(self._actions.schema or {})[name] if values is not listed else ():
            field |= {"minimum": values[0], "maximum": values[-1]}
        self._actions.learned[name] = "a refusal"

    def widen(self) -> None:
        """A refusal may list only what is allowed at that moment. Later refusals then name the other values."""
        for name in [name for name, place in self._actions.learned.items() if place == "a refusal"]:
            for field in top_fields(self._actions.schema or {})[name]:
                for move, seen in (one for trace in self._prober.traces for one in trace.moves):
                    said = self._said(seen) if move.get(name) in field.get("enum", ()) else ""
                    values = prose.possible_values(said)[:1] if name in said or str(move.get(name)) in said else []
                    for value in prose.as_typed(values[0]) if values and prose.announces_values(said) else ():
                        if value not in field["enum"] and type(value) is type(field["enum"][0]):
                            field["enum"].append(value)


def list_steady_values(actions: ActionSpace, readings: list[Reading]) -> None:
    """Where the legal moves were the same in every reply, they are the field's enum, which the prompt can show."""
    for source in actions.legal:
        lists = [values for reading in readings if not reading.done and (values := source.read(reading))]
        if lists and all(set(values) == set(lists[0]) for values in lists) and actions.schema:
            if any("enum" not in field for field in top_fields(actions.schema)[source.field]):
                actions.learned[source.field] = f"`{dotted(source.path)}`"
            limit_field(actions.schema, source.field, lists[0])
    require_choice(actions.schema or {})


def take_listed_moves(actions: ActionSpace, documents: list[Any]) -> None:
    """A page such as `/` may list the moves. They are the values of the one field that picks a move and lists none."""
    fields = top_fields(actions.schema or {})
    names = [name for name in fields if prose.names_a_choice(name) and fields[name][0].get("type") == "string"]
    lists = (value for page in documents for path, value in fields_of(page) if _LISTS_MOVES.fullmatch(path[-1]))
    moves = next((one for one in map(as_list, lists) if len(one) > 1 and all(map(is_word, one))), [])
    taken = fields.keys() | {value for alike in fields.values() for value in alike[0].get("enum", ())}
    if len(names) == 1 and moves and not taken & set(moves) and not actions.legal and not actions.examples:
        limit_field(actions.schema or {}, names[0], moves)
        actions.learned[names[0]] = "the server's pages"


def what_is_unknown(actions: ActionSpace, shown: str) -> str | None:
    """What the model would have to guess, given the instructions and first observation that it is `shown`."""
    if actions.source is None:
        return "gives no schema"
    schema = actions.schema or {}
    for name, (field, *_) in top_fields(schema).items() if actions.source != "option" and not actions.examples else ():
        about = f"{field.get('description', '')} {schema.get('description', '')}"
        required = all(name in (branch.get("required") or [name]) for branch in branches(schema))
        listed = prose.possible_values(field.get("description", "")) or any(one.field == name for one in actions.legal)
        numbered = field.get("type") == "integer" and not field.keys() & {"maximum", "exclusiveMaximum", "description"}
        if required and (numbered or field.get("type") == "string") and prose.names_a_choice(name) and not listed:
            return f"lists no values for `{name}`"
        told = prose.possible_values(about) or _OFFERS.search(shown) or SHELL.search(f"{about} {shown}")
        if required and name in ("command", "cmd") and field.get("type") == "string" and not (listed or told):
            return f"names no commands for `{name}`"
        if field in _BARE_OBJECTS and name not in f"{about} {shown}":
            return f"does not say what `{name}` holds"
    return None
