"""The build recipes of a frozen environment's extensions."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from envfix.catalog.packages import facts_of
from envfix.environment.audit import Audit
from envfix.errors import RefusalError
from envfix.freezing.finder import Finder
from envfix.freezing.lock_entries import LockEntry, pylock_of
from envfix.freezing.pins import FrozenPin
from envfix.judge import judge_component
from envfix.model.finding import Finding, errors_in
from envfix.model.host import Gpu, Host
from envfix.model.stack import Stack
from envfix.solver.build_choices import BuildChoices
from envfix.solver.compiled import component_built, with_recipes
from envfix.solver.lock import Lock, Locker

_FROM_THE_TOOLCHAIN = ("FORCE_CUDA", "TORCH_CUDA_ARCH_LIST")


def with_builds(
    finder: Finder,
    audit: Audit,
    pins: Mapping[str, FrozenPin],
    found: Mapping[str, LockEntry],
    stack: Stack,
    adapt: bool,
) -> Iterator[tuple[LockEntry, list[Finding]]]:
    """A recipe that envfix recorded stays while it fits. Any other is read from the source."""
    torch, request = stack.torch, finder.request
    compiler = finder.compiler()
    for name, locked in found.items():
        package, recorded = locked.package, pins[name].build if name in pins else None
        if recorded and torch and recorded.toolchain.torch == torch.name:
            component = component_built(package, recorded, torch)
            faults = (errors_in(judge_component(component, h, torch)) for h in request.hosts)
            if package.version == pins[name].version and not (adapt and any(faults)):
                yield locked.changed(build=recorded), []
                continue
        if not (torch and (package.is_source or facts_of(name).compiles_at_run_time)):
            continue
        derived = (*_FROM_THE_TOOLCHAIN, *facts_of(name).build_env)
        given = (
            {k: v for k, v in recorded.variables.items() if k not in derived} if recorded else {}
        )
        hosts = request.hosts if adapt else _built_for(audit, name, request.hosts)
        locker = Locker(
            replace(request, hosts=hosts, builds=BuildChoices(given)), compiler, finder.out, {}
        )
        alone = Lock(stack, (package,), pylock_of([locked.row]), ())
        try:
            lock = with_recipes(locker, alone, [replace(package, build=recorded)])
        except RefusalError as refusal:
            summary = f"the plan has no build recipe for {name}: {refusal.message}"
            note = Finding("no-recipe", "toolchain", "warning", summary, refusal.hint, subject=name)
            yield locked, [note]
            continue
        notes = list(lock.findings)
        if lock.packages[0].build and not recorded and name in pins and pins[name].is_checkout:
            summary = f"{name} was compiled by hand, so the variables of that build are not known. "
            summary += "The plan has the recipe that envfix would use"
            notes.append(Finding("built-by-hand", "toolchain", "note", summary, subject=name))
        yield LockEntry(lock.packages[0], locked.row), notes


def _built_for(audit: Audit, name: str, hosts: tuple[Host, ...]) -> tuple[Host, ...]:
    """Where there is no GPU, the GPUs that the installed build has machine code for."""
    if any(host.gpus for host in hosts):
        return hosts
    # What was built in place belongs to no package.
    own = [c for c in audit.stack.others if c.package == name]
    own = own or [c for c in audit.stack.others if not c.package]
    capabilities = sorted({t.capability for c in own for t in c.targets or () if not t.ptx})
    return (replace(hosts[0], gpus=tuple(Gpu(c.sm, c) for c in capabilities)),)
