"""Spell out how to install a package that is compiled against torch."""

import re

from envfix.catalog.packages import PackageFacts, facts_of
from envfix.logs.matching import Case, Hit
from envfix.logs.rules import look_up
from envfix.model.versions import within

_PREBUILT = "A wheel from its makers for exactly this torch, CUDA and Python avoids the build"


def with_install_command(hit: Hit, case: Case) -> Hit:
    """The hit with a fix that names the package and the command, if the catalog knows them."""
    rule = hit.rule
    # With the environment at hand, the audit knows the versions better.
    if not rule.installs or (rule.installs == "again" and case.site.folders):
        return hit
    if case.setting(hit.index).vendor in ("amd", "apple") or not (facts := _package(hit, case)):
        return hit
    again = rule.installs == "again"
    if rule.installs == "for-gpu":
        fix = _retargeted(facts, case)
    else:
        fix = look_up("install", facts.name) or (
            _released(facts, case, again) if facts.companion else _compiled(facts, again)
        )
    if not fix:
        return hit
    sure = "certain" if rule.confidence == "certain" else "likely"
    return hit.reworded(fix=fix, command="envfix check", confidence=sure, packages=True, maybe=())


def _package(hit: Hit, case: Case) -> PackageFacts | None:
    """The one that the message names, or else the last that the traceback passed through."""
    if module := hit.match.groupdict().get("module") or hit.groups.get("wanted"):
        words = [module.partition(".")[0]]
    elif re.search(r"\.(?:so|pyd)\b", hit.line.text):
        words = re.findall(r"-packages[/\\](\w+)", hit.line.text)[:1]
    else:
        words = [*re.findall(r"\w+", hit.line.text), *case.setting(hit.index).packages[-1:]]
    named = (facts_of(look_up("extension", w) or w.lower().replace("_", "-")) for w in words)
    known = (f for f in named if f.compiles_cuda or f.git or look_up("install", f.name))
    return next(known, None)


def _released(facts: PackageFacts, case: Case, again: bool) -> str:
    """Each release of a companion is built for one torch."""
    name, torch = facts.name, case.facts.torch
    index = ", from the same index as torch" * facts.on_torch_index
    fitting = [
        row["version"]
        for row in facts.releases.values()
        if torch and within(torch.base_version, row["torch"])
    ]
    if torch and fitting:
        flags = "--force-reinstall --no-deps " * (again and facts.on_torch_index)
        return (
            f"install the {name} that was built for torch {torch.base_version}{index}: "
            f"`pip install {flags}{name}=={fitting[-1]}`"
        )
    first = f"uninstall {name}, and then " if again else ""
    return (
        f"{first}run `pip install {name} torch==<the installed version>`{index}. "
        f"Naming torch makes pip choose the {name} that was built for it"
    )


def _retargeted(facts: PackageFacts, case: Case) -> str:
    """Empty for a package that runs only on some GPUs, or that has its own way to be installed."""
    if facts.companion or facts.capabilities or look_up("install", facts.name):
        return ""
    own = ((k, v) for k, v in facts.build_env.items() if v in ("{numbers}", "{dotted}"))
    variable, form = next(own, ("TORCH_CUDA_ARCH_LIST", "{dotted}"))
    known = sorted({gpu.capability for gpu in case.facts.host.gpus if gpu.capability})
    dotted = ";".join(map(str, known)) or "8.6"
    value = form.format(dotted=dotted, numbers=dotted.replace(".", ""))
    example = f"`{variable}` to the GPU's compute capability, such as `{value}`,"
    return _compiled(facts, True, f'`{variable}="{value}"`' if known else example)


def _compiled(facts: PackageFacts, again: bool, targets: str = "") -> str:
    if facts.cannot_build:
        return ""
    source = f"git+{facts.git}" if facts.git else facts.name
    # Several `setup.py` files would download the same unsuitable wheel once more.
    forced = [f"`{k}={v}`" for k, v in facts.build_env.items() if again and "FORCE_BUILD" in k]
    forced += [targets] if targets else []
    needs = " ".join(facts.build_requires or ["ninja", "setuptools", "wheel"])
    build = f"uninstall {facts.name}, and build it" if again else f"build {facts.name}"
    fix = (
        f"{build} for the {'GPU' if targets else 'installed torch'}: run `pip install {needs}`, "
        f"set {' and '.join([*forced, '`CUDA_HOME`'])} (to the toolkit of torch's CUDA version), "
        f"and run `pip install --no-build-isolation --no-cache-dir {source}`"
    )
    if facts.git:
        fix += ". If the project has its own copy, name that folder instead"
    elif again:
        fix += ", naming the version that you had"
    if facts.wheels and not targets:
        fix += f". {_PREBUILT}"
    if facts.name_taken:
        fix += f". The `{facts.name}` on PyPI is another project"
    return fix
