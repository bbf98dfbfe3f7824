"""`envfix setup`: from a clone to a venv in which its entry points import."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from envfix.adjust.changes import plan_changes
from envfix.adjust.choices import undeclared_imports
from envfix.adjust.locking import ProjectLocker
from envfix.adjust.outcome import with_outcome
from envfix.adjust.proof import ImportCheck
from envfix.adjust.pythons import Interpreters
from envfix.adjust.search import Adjuster, VenvTrial
from envfix.commands.build_log import explained_builds
from envfix.commands.install import InstallOptions, InstallResult, install_plan
from envfix.commands.verify import smoke_test
from envfix.environment import fit, locate
from envfix.environment.install import install_venv
from envfix.environment.inventory import Inventory
from envfix.environment.layout import read_layout
from envfix.errors import InputError, RefusalError
from envfix.host.detect import detect_host
from envfix.host.presets import python_of
from envfix.host.select import HostFlags
from envfix.index.settings import choose_indexes
from envfix.model.host import Host
from envfix.model.plan import Plan
from envfix.project import markers
from envfix.project.repository.history import last_change
from envfix.project.repository.reading import Repository, read_repository
from envfix.project.repository.submodules import fetch_submodules
from envfix.recipes.folder import existing_plan
from envfix.recipes.manifest import read_manifest
from envfix.recipes.options import RecipeOptions, recipe_hosts, with_platform
from envfix.recipes.write import write_recipe
from envfix.smoke.script import frameworks_of
from envfix.solver.as_of import parse_day, today
from envfix.solver.build_choices import build_choices
from envfix.system.text import read_text

_MUCH_EARLIER = timedelta(days=120)


@dataclass(frozen=True)
class SetupOptions:
    path: Path = Path()
    entries: Sequence[str] = ()
    requirements: Sequence[str] = ()
    """Those of `--with`."""
    files: Sequence[Path] = ()
    as_of: str | None = None
    env: Path | None = None
    out: Path | None = None
    """The default is `gpu-env` in the project's folder."""
    python: str | None = None
    recipe: RecipeOptions = field(default_factory=lambda: RecipeOptions("venv"))
    upgrade: bool = False
    no_verify: bool = False
    require_gpu: bool = False
    flags: HostFlags = field(default_factory=HostFlags)
    pypi_only: bool = False
    index_url: str | None = None
    torch_index: str | None = None
    build_env: Sequence[str] = ()
    wheels_from: Sequence[str] = ()


@dataclass(frozen=True)
class SetupResult:
    plan: Plan
    out: Path
    install: InstallResult
    imports: tuple[ImportCheck, ...]
    sources: tuple[str, ...]
    """The files, extras and README that the requirements were taken from."""
    date_reason: str

    @property
    def works(self) -> bool:
        return all(check.status != "fail" for check in self.imports)

    @property
    def exit_code(self) -> int:
        return self.install.exit_code if self.works else 1

    def to_json(self) -> dict[str, Any]:
        plan, installed = self.plan.to_json(), self.install.to_json()
        more = [finding for finding in installed["findings"] if finding not in plan["findings"]]
        del plan["format"]  # the stored plan has a format of its own
        return {
            **plan,
            **installed,
            "verdict": installed.get("verdict", "imports-only") if self.works else "failed",
            "findings": [*plan["findings"], *more],
            "sources": list(self.sources),
            "imports": [check.to_json() for check in self.imports],
        }


def setup(
    options: SetupOptions, progress: Callable[[str], None] = lambda line: None
) -> SetupResult:
    root, flags, recipe = options.path, options.flags, options.recipe
    if recipe.kind == "kaggle":
        raise InputError("`setup` makes no notebooks", "use `envfix resolve --format kaggle`")
    asked_day = parse_day(options.as_of) if options.as_of is not None else None
    builds = build_choices(options.build_env, options.wheels_from, recipe.toolkit)
    out = options.out or root / "gpu-env"
    env = locate.install_folder(options.env or (None if root == Path() else root / ".venv"))
    how = InstallOptions(
        out, env, flags=flags, require_gpu=options.require_gpu, no_verify=options.no_verify
    )
    fetch_submodules(root, progress)
    repository = read_repository(
        root, options.entries, options.files, options.requirements, flags.cpu
    )
    requirements = repository.requirements
    given = locate.choose_python(options.python) if options.python else locate.python_of_venv(env)
    python = given.version if given else python_of(flags.targets)
    urls = [entry.location for entry in requirements.entries if entry.location]
    indexes = choose_indexes(options.index_url, options.torch_index, requirements.options, urls)
    previous = existing_plan(out, requirements.files)
    hosts = recipe_hosts(
        recipe, with_platform(recipe, flags, python or locate.own_python().version)
    )
    is_here = flags == HostFlags() and recipe.kind == "venv"
    machine = hosts[0] if is_here else detect_host(probe_gpus=not flags.cpu)

    def install(plan: Plan, base: locate.Python | None) -> None:
        fit.check_fit(plan, hosts, machine)
        with explained_builds():
            install_venv(plan, out, env, indexes, base, progress)

    progress("Setting up the project. This runs its build and its imports, but none of its scripts")
    interpreters = Interpreters(indexes, [given] if given else [], progress)
    venv = VenvTrial(repository, env, install, bool(fit.usable(machine).gpus), progress)
    inputs, previous = _digest(repository, options), None if options.upgrade else previous
    plan, checks = previous, None
    if (
        previous
        and _still_holds(previous, inputs, hosts, python, is_here)
        and _meets_with_flags(previous, repository)
    ):
        with contextlib.suppress(RefusalError):
            venv.install(previous, interpreters.find(previous.python))
            checks = venv.prove()
    if plan and checks and all(check.status != "fail" for check in checks):
        # What failed last time for want of a system library is history now.
        plan = replace(plan, findings=tuple(f for f in plan.findings if f.severity != "error"))
        if plan != previous or read_manifest(out) or recipe.kind != "venv":
            pylock = read_text(out / "pylock.toml")
            plan = write_recipe(out, plan, pylock, recipe, indexes, None, progress)
    else:
        locker = ProjectLocker(
            repository, hosts, indexes, out, options.pypi_only, builds, interpreters, progress
        )
        first_day = asked_day or repository.date.day
        kept = previous if previous and previous.as_of == first_day else None
        days = [asked_day] if asked_day else _days(repository)
        attempt = Adjuster(locker, venv, python, progress).run(days, kept)
        locked, checks = locker.installable(attempt.locked), attempt.checks
        installed = Inventory(read_layout(env, {}))
        changes = plan_changes(locked, repository, installed, python_is_fixed=bool(python))
        plan = replace(locked.plan, changes=changes)
        plan = with_outcome(plan, attempt, repository, installed, inputs)
        plan = write_recipe(out, plan, locked.pylock, recipe, indexes, None, progress)

    base = locate.Python(plan.python, interpreters.find(plan.python))
    if any(check.status == "fail" for check in checks):
        done = InstallResult(env, venv.prover.python, (), (), (), None)
    else:
        done = install_plan(
            plan, indexes, base, replace(how, no_verify=True), just_resolved=is_here
        )
    done = replace(done, installed=venv.installed, removed=venv.removed)
    if not options.no_verify:
        tested = smoke_test(
            done.python,
            machine,
            cpu=plan.cpu_only,
            require_gpu=options.require_gpu,
            frameworks=frameworks_of(plan.stack),
            progress=progress,
        )
        done = replace(done, verification=tested)
    sources = tuple(map(str, filter(None, [*repository.dependencies.sources, repository.lock])))
    return SetupResult(plan, out, done, checks, sources, _date_reason(plan, repository, asked_day))


def _days(repository: Repository) -> Iterator[date]:
    """The project's date, the earlier one on which its requirements were written, and today."""
    day = repository.date.day
    yield day
    written = last_change(repository.root, repository.requirements.files)
    if written and written < day - _MUCH_EARLIER:
        yield written
    if day < today():
        yield today()


def _date_reason(plan: Plan, repository: Repository, asked: date | None) -> str:
    if asked:
        return "as `--as-of` asks"
    if plan.as_of == repository.date.day:
        return repository.date.reason
    return f"which worked better than the project's own date, {repository.date.day}"


def _digest(repository: Repository, options: SetupOptions) -> str:
    """Of all that decides the lock, but the machine and the date."""
    own = repository.requirements
    added = (addition.entry for addition in undeclared_imports(repository))
    lines = [entry.written for entry in (*own.entries, *own.constraints, *added)]
    names = [entry.name for entry in repository.entry_points]
    metadata = repository.metadata
    facts = [
        own.pythons,
        repository.python and repository.python[0],
        repository.locked,
        metadata.name,
        metadata.scripts,
    ]
    builds = [*options.build_env, *options.wheels_from]
    text = json.dumps([lines, names, facts, options.as_of, options.pypi_only, builds])
    return hashlib.sha256(text.encode()).hexdigest()


def _meets_with_flags(plan: Plan, repository: Repository) -> bool:
    """A `--with` that repeats a line of the project has the same digest, but may not be moved."""
    pins, host = plan.stack.pins, plan.hosts[0]
    where = markers.environment(host.os, host.arch, plan.python)
    return all(
        entry.specifier.contains(pins[entry.name], prereleases=True)
        for entry in repository.requirements.entries
        if not entry.place and entry.name and entry.name in pins
        if markers.holds(entry.marker, where)
    )


def _still_holds(
    plan: Plan, inputs: str, hosts: Sequence[Host], python: str | None, is_here: bool
) -> bool:
    """On another machine, the plan is tried before any search."""
    same_kind = plan.hosts == tuple(hosts) or (is_here and not plan.cpu_only)
    return (
        bool(plan.project and plan.project.inputs == inputs)
        and same_kind
        and python in (None, plan.python)
    )
