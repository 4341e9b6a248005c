"""Which of seed, task and level a server's reset takes, under what names, and which of their values it accepts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from envs.errors import BadInput, unknown
from envs.remote.detect.catalogue import Catalogue, catalogue_of, number_levels, spread
from envs.remote.detect.choosers import FIRST_SEED, Choosers, is_level_name
from envs.remote.detect.probe import JUNK, Prober
from envs.remote.dialects import prose
from envs.remote.dialects.link import Start
from envs.remote.dialects.pages import Pages, Route
from envs.remote.dialects.replies import Reading
from envs.remote.options import RemoteOptions
from envs.remote.starts import FEWEST_TO_HOLD_OUT, LEVEL_KEYS, TASK_KEYS, Place, Starts
from envs.remote.understood import some

_MOST_TRIED = 32
"""Up to this many tasks are each started once. Of more, a spread of half as many is."""
_NO_WAY_TO_CHOOSE = "The server lists tasks, but no way to choose one was found. Name it in `task_argument`."


def documented_arguments(route: Route, catalogue: Catalogue, options: RemoteOptions) -> Starts:
    """What the server's documents and the user's options say. Nothing is sent."""
    fixed, given = Start(), options.reset_args
    for name in (*given, *filter(None, [options.task_argument])):
        if not route.open_ended and not route.place(name):
            raise BadInput(f"The server's reset would ignore {name!r}. {unknown('argument', name, route.fields)}")
    for name, value in given.items():
        fixed = fixed.plus(route.place(name) or (name, "body"), value)
    if catalogue.table:
        return Starts(catalogue, fixed, ("seed", "body"), ("task_id", "body"), ("difficulty", "body"))
    seeds = [name for name in route.fields if "seed" in name.lower()]
    starts = Starts(catalogue, fixed, route.place("seed", "random_seed", *seeds) or ("seed", "body"))
    if options.task_argument:
        starts.task = route.place(options.task_argument) or (options.task_argument, "body")
    elif given.keys() & set(TASK_KEYS):
        starts.catalogue = Catalogue()
    else:
        starts.task = route.place(*TASK_KEYS)
    if starts.task and not catalogue.tasks and starts.task[0] in route.fields:
        starts.catalogue = catalogue_of(route.fields[starts.task[0]][1].get("enum", []))
    if options.task_values:
        _take_values(starts, options.task_values, bool(options.task_argument))
    _documented_levels(starts, route, catalogue.levels)
    return starts


def _take_values(starts: Starts, values: tuple[int | str, ...], own_argument: bool) -> None:
    names, known = [str(value) for value in values], starts.catalogue.tasks
    if missing := next((name for name in names if name not in known), None):
        if known and not own_argument:
            raise BadInput(f"`task_values` names a task that the server lacks. {unknown('task', missing, known)}")
        starts.catalogue = catalogue_of(values)
    else:
        starts.catalogue.keep(names)
    starts.source = "given"


def _documented_levels(starts: Starts, route: Route, listed: dict[int, Any]) -> None:
    place = route.place(*LEVEL_KEYS) or (("difficulty", "body") if listed and route.open_ended else None)
    graded = starts.task and any(task.difficulty is not None for task in starts.catalogue.tasks.values())
    starts.catalogue.levels = {}
    if place and place != starts.task and not graded and not any(name in starts.fixed for name in LEVEL_KEYS):
        schema = route.fields.get(place[0], ("", {}))[1]
        span = prose.stated_span(schema.get("description", "")) or range(0)
        low, high = schema.get("minimum", span.start), schema.get("maximum", span.stop - 1)
        bounded = list(range(int(low), int(high) + 1)[:100]) if schema.get("type") == "integer" else []
        starts.catalogue.levels = listed or number_levels(schema.get("enum") or bounded)
        starts.level = place if starts.catalogue.levels else None


def settle_arguments(
    prober: Prober, starts: Starts, route: Route, pages: Pages, options: RemoteOptions, notes: list[str]
) -> None:
    """Tries the documented arguments, drops what the server refuses, and looks for the ones that it does not list."""
    if starts.catalogue.table:
        prober.reset(starts.probing(FIRST_SEED))
        return
    choosers = Choosers(prober, starts, route, pages)
    unplaced = starts.task is None and bool(starts.catalogue.tasks)
    working = _find_working(prober, starts)
    if unplaced:
        # If time runs out, the key that the reply itself uses is the best guess.
        echoed = prober.starts[0][1].find(TASK_KEYS)[0] if working else None
        starts.task, known, starts.source = (echoed or TASK_KEYS[0], "body"), starts.source, "assumed"
        starts.task = _find_task_key(prober, replace(starts, task=None), choosers, working)
        starts.source = "given" if known == "given" else "probed"
        if starts.task is None and options.task_values:
            raise BadInput("No argument of reset was found to take `task_values`. Name it in `task_argument`.")
        if starts.task is None and len(starts.catalogue.tasks) > 1:
            starts.catalogue = Catalogue(levels=starts.catalogue.levels)
            notes += [_NO_WAY_TO_CHOOSE] * (not options.reset_args)
        working = working or _find_working(prober, starts)
    if options.task_argument:
        _confirm_argument(prober, starts, choosers, options.task_argument)
        working = working or _find_working(prober, starts)
    if working:
        _drop_refused(prober, starts, notes, strict=bool(options.task_values))
        _check_reset_args(prober, starts, route, notes)
    if choosers.search(working):
        notes[:] = [note for note in notes if note != _NO_WAY_TO_CHOOSE]
        if working := _find_working(prober, starts):
            _drop_refused(prober, starts, notes, strict=False)
    notes += [
        f"Reset reads `{name}`, but its values were not found, so only its default is played. Which are they? "
        "Give them with `task_argument` and `task_values`."
        for name in dict.fromkeys(choosers.unsolved)
    ]
    if not working:
        prober.reset(replace(starts, seed=None).probing(0))  # Raises, with the server's own words.


def _find_working(prober: Prober, starts: Starts) -> bool:
    """Whether some reset is taken. The seed is dropped if it is what the server refuses."""
    kinds = starts.kinds()
    for kind in dict.fromkeys([*kinds[:2], *spread(kinds, 6)] if starts.task or starts.level else kinds[:1]):
        if prober.accepts(starts.probing(FIRST_SEED, kind)):
            return True
        if starts.seed and prober.accepts(replace(starts, seed=None).probing(0, kind)):
            starts.seed = None
            return True
    return False


def _find_task_key(prober: Prober, starts: Starts, choosers: Choosers, working: bool) -> Place | None:
    values = [task.value for task in starts.catalogue.tasks.values()]
    for place in choosers.places():
        if is_level_name(place[0]) and starts.level:
            continue
        if _follows(prober, starts, place, values) if working else _find_working(prober, replace(starts, task=place)):
            return place
    return None


def _follows(prober: Prober, starts: Starts, place: Place, values: list[Any]) -> bool:
    """Unknown arguments are dropped silently, so a key counts only if the reply follows it."""
    base = replace(starts, task=None).probing(FIRST_SEED)
    taken: list[tuple[Any, Reading]] = []
    tried = list(dict.fromkeys([values[0], values[-1], *spread(values, 6)]))
    for count, value in enumerate(tried, 1):
        if reading := prober.accepts(base.plus(place, value)):
            taken.append((value, reading))
        if taken and count > len(taken):
            return True  # It takes one value and refuses another.
        if len(taken) == 2:
            break
    if taken and all(str(reading.find((place[0], *TASK_KEYS))[1]) == str(value) for value, reading in taken):
        return True
    if len(taken) < 2 or _alike(prober, taken[0][1], taken[1][1], blur=False):
        return False
    # Noise may move the decimals, which then cannot be what tells two tasks apart.
    blur = not _alike(prober, taken[0][1], taken[1][1], blur=True)
    return all(_alike(prober, first, prober.reset(base.plus(place, value)), blur) for value, first in reversed(taken))


def _alike(prober: Prober, one: Reading, other: Reading, blur: bool) -> bool:
    view = prober.view.ignoring_noise(one, other, set())
    return view.steady(view.text(one)) == view.steady(view.text(other)) if blur else view.text(one) == view.text(other)


def _confirm_argument(prober: Prober, starts: Starts, choosers: Choosers, name: str) -> None:
    """Finds where the user's `task_argument` goes, and its values if they were not given. Raises BadInput."""
    values = [task.value for task in starts.catalogue.tasks.values()]
    bare = replace(starts, task=None)
    for place in choosers.places_of(name):
        if values:
            refuses_junk = prober.accepts(bare.probing(FIRST_SEED).plus(place, values[0])) and not prober.accepts(
                bare.probing(FIRST_SEED).plus(place, JUNK if isinstance(values[0], str) else 10**9)
            )
            if refuses_junk or _follows(prober, bare, place, values):
                starts.task, starts.source = place, "given"
                return
        elif found := choosers.values_of(place):
            starts.task, starts.catalogue = place, replace(catalogue_of(found), levels=starts.catalogue.levels)
            return
    raise BadInput(
        f"`task_argument` is {name!r}, but no value of it chose a problem: the server refused each or started the same "
        "way. Check its spelling, and give its values in `task_values`."
    )


def _drop_refused(prober: Prober, starts: Starts, notes: list[str], strict: bool) -> None:
    """Starts each task and each level once. One that is refused with two different partners is given up."""
    catalogue = starts.catalogue
    levels, names = list(catalogue.level_numbers()), list(catalogue.tasks) or ["default"]
    tried = names if len(names) <= _MOST_TRIED else [*spread(names, _MOST_TRIED // 2), names[-1]]

    def taken(task: str, level: int) -> bool:
        # A second try, since one failure may be a passing fault.
        start = starts.probing(FIRST_SEED, (task, level))
        return bool(prober.accepts(start) or prober.accepts(start))

    refused = [task for task in tried if starts.task and not any(taken(task, level) for level in levels[:2])]
    if refused and strict:
        raise BadInput(f"The server refuses to start {refused[0]!r}, which `task_values` names. Leave it out.")
    if refused and len(refused) < len(names):
        catalogue.keep(name for name in names if name not in refused)
        notes.append(f"The server lists tasks that it then refuses, so they are left out: {some(refused)}.")
    partners = list(catalogue.tasks)[:2] or ["default"]
    closed = [level for level in catalogue.levels if not any(taken(task, level) for task in partners)]
    if closed and len(closed) < len(levels):
        values = [catalogue.levels.pop(level) for level in closed]
        notes.append(f"The server documents levels that it then refuses, so they are left out: {some(values)}.")


def _check_reset_args(prober: Prober, starts: Starts, route: Route, notes: list[str]) -> None:
    """An undocumented argument with no visible effect may still set something hidden, so it is only remarked on."""
    start = starts.probing(FIRST_SEED)
    for name in [name for name in starts.fixed.body if not route.place(name)][:4]:
        own, other = prober.accepts(start), prober.accepts(start.changing((name, "body"), JUNK))
        bare = prober.accepts(Start({key: value for key, value in start.body.items() if key != name}, start.query))
        if own and other and bare and _alike(prober, own, other, False) and _alike(prober, own, bare, False):
            notes.append(f"`{name}` in `reset_args` did not change the start. Check that the server reads it.")


def hold_out(starts: Starts, given: tuple[int | str, ...]) -> None:
    """Keeps some tasks for evaluation, where the server does not and seeds alone would not give fresh problems."""
    catalogue, names = starts.catalogue, [str(value) for value in given]
    if names and catalogue.table:
        raise BadInput("This server states its own splits, so `held_out` cannot change them. Leave it out.")
    if [name.lower() for name in names] == ["none"] and "none" not in catalogue.tasks:
        catalogue.hold_out((), ())
    elif names:
        if missing := next((name for name in names if name not in catalogue.tasks), None):
            raise BadInput(f"`held_out` matches nothing. {unknown('task', missing, catalogue.tasks)}")
        if not catalogue.tasks.keys() - set(names):
            raise BadInput("`held_out` names every task, which leaves none to train on. Name fewer.")
        catalogue.hold_out(*((names[::2], names[1::2]) if len(names) > 3 else (names, names)))
    elif not (catalogue.splits or catalogue.table or starts.holds_out_by_count):
        # Among very many tasks each is a problem, and a seed is likely only to shuffle it.
        fresh_seeds = starts.seeding == "seeded" and not starts.few and not starts.pools
        if len(catalogue.tasks) >= (_MOST_TRIED if fresh_seeds else FEWEST_TO_HOLD_OUT):
            catalogue.hold_out_some()
