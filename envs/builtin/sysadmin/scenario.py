"""From a Problem to a broken machine and the complaint about it.

Validation and test problems are worded by templates. Most training problems, and the test problems from
`NEW_STYLES_SEED` on, are worded by `complaints`, and mostly strike real services.
"""

from __future__ import annotations

import random
from typing import NamedTuple

from envs.builtin.sysadmin import complaints, names, wordings
from envs.builtin.sysadmin.builder import Builder
from envs.builtin.sysadmin.complaints import Complaint
from envs.builtin.sysadmin.faults import FAMILIES, Slots, plant_decoy
from envs.builtin.sysadmin.files import Files
from envs.builtin.sysadmin.machine import Machine
from envs.builtin.sysadmin.units import ERRORS
from envs.core import Problem

NEW_STYLES_SEED = 10**12

_TEMPLATE_SHARE = (0.4, 0.25, 0.25, 0.15)
"""By level, the share of training problems that templates word."""
_RESOURCE_FAULTS = ("disk_full", "runaway_process", "memory_hog")
_DOCUMENTS = ("{}.docx", "{}.xlsx", "{}.txt", "{}.pdf", "Documents/{}.odt", "work/{}.csv", "{}.py")


class Scenario(NamedTuple):
    machine: Machine
    complaint: str
    culprit: Slots


def stage(problem: Problem, files: Files) -> Scenario:
    """Builds the problem's machine in `files`, and breaks it."""
    rng = problem.rng("people")
    if problem.split == "train" and rng.random() >= _TEMPLATE_SHARE[problem.level]:
        return _in_peoples_words(problem, files, "train", rng)
    if problem.split == "test" and problem.seed >= NEW_STYLES_SEED:
        return _in_peoples_words(problem, files, "held_out", rng)
    build = Builder(files, problem.rng("machine"), problem.split)
    culprit, decoy = _break(build, problem, problem.task)
    return Scenario(build.machine, _from_templates(problem, culprit, decoy), culprit)


def _break(build: Builder, problem: Problem, reported: str) -> tuple[Slots, str | None]:
    """Injects the fault that the complaint is about, and those behind it. Returns its culprit, and the decoy."""
    family, victim = FAMILIES[reported], build.apps[-1]
    decoy = plant_decoy(build, victim, reported) if problem.level == 2 else None
    culprit: Slots = {"service": victim.name, **family.inject(build, victim)}
    if problem.level == 3:
        others = [task for task in ERRORS if task != problem.task]
        if family.symptom != "service" and "blocked_port" in others:
            # A blocked port fails no unit, so a complaint that names no service would give no lead to it.
            others.remove("blocked_port")
        hidden = build.rng.sample(others, build.rng.choice((1, 2)))
        for task in hidden if reported == problem.task else [problem.task, *hidden[1:]]:
            FAMILIES[task].inject(build, victim)
    build.machine.settle()
    if decoy and family.symptom == "service":
        build.machine.log(victim, f"warning: {decoy} is slow to answer")
    return culprit, decoy


def _in_peoples_words(
    problem: Problem, files: Files, collection: complaints.Collection, rng: random.Random
) -> Scenario:
    reported = problem.task
    if collection == "train" and problem.level == 3 and problem.task in ERRORS and rng.random() < 0.5:
        # Three families in fourteen are too few to teach the complaints that people make most, so one of them hides
        # the task's own fault here.
        reported = rng.choice(_RESOURCE_FAULTS)
    complaint = complaints.draw(collection, reported, problem.level, rng)
    build = Builder(files, problem.rng("machine"), problem.split, _victim(complaint, reported, rng))
    victim, person = build.apps[-1], rng.choice(build.jobs).user
    document = f"/home/{person}/{rng.choice(_DOCUMENTS).format(build.word())}"
    build.valuable(document, f"unfinished work of {person}\n")
    if reported == "stopped_service" and complaint.look == "status" and problem.level == 1 and rng.random() < 0.6:
        build.machine.stop(victim)
        build.machine.settle()
        culprit, decoy = Slots(service=victim.name, dependency=victim.name), None
    else:
        culprit, decoy = _break(build, problem, reported)

    slots = {**culprit, "port": victim.port, "user": victim.account, "domain": victim.domain, "file": document}
    text = complaint.fill(slots | {"Service": names.capitalised(victim.name), "person": person.capitalize()})
    keep = reported in _RESOURCE_FAULTS
    if not decoy and keep and collection == "train" and rng.random() < 0.25:
        decoy = victim.database if reported == "disk_full" else rng.choice(build.jobs).name
    if decoy:
        asides = names.share(wordings.KEEP if keep else wordings.HUNCHES, problem.split)
        more = complaints.asides("keep" if keep else "hunch") if collection == "train" else ()
        text += " " + wordings.fill(rng.choice((*asides, *more)), rng, {"name": decoy})
    return Scenario(build.machine, text, culprit)


def _victim(complaint: Complaint, fault: str, rng: random.Random) -> str | None:
    """The real service that the fault strikes, or None for an app with a made-up name."""
    if complaint.service:
        return complaint.service
    if fault == "nginx_syntax" or rng.random() < 0.15:
        return "nginx"
    return rng.choice(list(names.SERVICE_PORTS)) if rng.random() < 0.8 else None


def _from_templates(problem: Problem, culprit: Slots, decoy: str | None) -> str:
    rng, symptom = problem.rng("complaint"), FAMILIES[problem.task].symptom

    def say(templates: tuple[str, ...], slots: Slots = culprit) -> str:
        return wordings.say(templates, problem.split, rng, slots)

    noticed = say(wordings.SYMPTOMS[symptom])
    if decoy:
        return f"{noticed} {say(wordings.HUNCHES if symptom in ('service', 'web') else wordings.KEEP, {'name': decoy})}"
    main = say(wordings.CAUSES[problem.task]) if problem.level == 0 else noticed
    forms = [main, main, f"{say(wordings.OPENERS)} {main}", f"{main} {say(wordings.CLOSERS)}"]
    return rng.choice([*forms, f"{noticed} {main}"] if problem.level == 0 else forms)
