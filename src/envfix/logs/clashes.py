"""Word a clash between Python packages: name both of them, and the pin that settles it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from envfix.catalog.names import newest_measured
from envfix.catalog.packages import facts_of, moves_torch
from envfix.logs.conflicts import Demand, demand_of, unmet_demands
from envfix.logs.matching import Case, Hit
from envfix.logs.rules import Alternative, look_up
from envfix.model.versions import parse_version
from envfix.skew.clash import PYTHON, Clash, clash_of
from envfix.skew.pins import SkewPin, find_pins, older_caller
from envfix.skew.site import SitePackages
from envfix.skew.tracebacks import Raised

_COMPILED_PART = re.compile(r"(?:_C|_ext|csrc|\w+_cuda)$")
_ASK = "`envfix fix --log` finds the release and tests it, and `envfix diagnose --online` names it"


def with_clash(hit: Hit, case: Case) -> tuple[Hit, Clash | None]:
    """The hit under a rule that is worded for its clash, if the traceback shows one."""
    if hit.rule.ranges == "unmet" and (demand := demand_of(hit.match)):
        return _with_range(hit, demand, case), None
    if not hit.rule.parties:
        return hit, None
    # Applications and people often pass a message on without its type and its traceback.
    last = case.setting(hit.index).last or Raised("TypeError", [hit.line.body])
    clash, site = clash_of(last, case.site), case.site
    if clash and not site.folders:
        site = SitePackages({**dict(_stated_versions(clash, case)), **site.versions})
        clash = clash_of(last, site)
    if not clash or _COMPILED_PART.match(clash.name or clash.module.rpartition(".")[2]):
        return hit, None
    if clash.kind == "absent" and (not clash.provider or _tied_to_torch(clash.provider)):
        return hit, None  # a plain `pip install` would pick a build blindly
    if clash.kind == "signature" and not clash.provider:
        return hit, clash
    demands = [demand for demand in unmet_demands(case.log) if demand.package == clash.provider]
    own = next((demand for demand in demands if demand.caller == clash.caller), None)
    if own and clash.kind not in ("stated", "absent", "inside") and not site.folders:
        clash = replace(clash, kind="stated", specifier=own.specifier)
    pin = _best(clash, site, case)
    sure = bool(pin or (clash.caller_module and clash.kind != "inside"))
    sure = sure and not (clash.guessed and (not pin or pin.basis == "table"))
    summary = pin.reason if pin and pin.basis != "stated" else clash.describe(site.versions)
    typo = Alternative("user-code", "the name is misspelt or misused", "no release then has it")
    mismatch = "abi-mismatch" if clash.compiled else "version-skew"
    confidence = "certain" if hit.rule.confidence == "certain" else "likely"
    worded = hit.reworded(
        category="library-missing" if clash.kind == "absent" else mismatch,
        confidence=confidence if sure else "possible",
        summary=_literal(summary),
        fix=_literal(_fix(clash, pin, site, case) + _in_the_way(demands, pin)),
        command=_command(pin, site),
        requirements=(pin.requirement,) if pin else (),
        packages=sure,
        maybe=() if sure else (typo,),
    )
    return worded, clash


def _with_range(hit: Hit, demand: Demand, case: Case) -> Hit:
    """Installers warn of many conflicts that do no harm, so only a lone one is a likely cause."""
    pin = SkewPin(demand.package, demand.specifier, "", "stated")
    alone = len(set(unmet_demands(case.log))) == 1 and not _tied_to_torch(pin.package)
    return hit.reworded(
        confidence="likely" if alone and hit.index >= len(case.log.lines) - 2 else "possible",
        fix=f"install `{pin.requirement}`{_along(pin)}, or a release of {demand.caller} that "
        f"accepts {demand.package} {demand.found}",
        command=hit.rule.command if _tied_to_torch(pin.package) else _command(pin, case.site),
        requirements=(pin.requirement,),
    )


def _along(pin: SkewPin) -> str:
    if note := look_up("along", pin.package):
        return f" ({note})"
    tied = _tied_to_torch(pin.package) and pin.package != "torch"
    return ", in a build for the installed torch" * tied


def _in_the_way(demands: list[Demand], pin: SkewPin | None) -> str:
    for demand in demands:
        if pin and pin.package == demand.package and demand.excludes(pin.specifier):
            return (
                f". But {demand}, and installing it undoes that change. Use a release of "
                f"{demand.caller} that allows `{pin.requirement}`, or uninstall it"
            )
    return ""


def _command(pin: SkewPin | None, site: SitePackages) -> str:
    if not pin or _tied_to_torch(pin.package):
        return "envfix fix"
    # Without it, pip keeps an installed release that is in the range and is at fault all the same.
    upgrade = pin.basis == "table" and pin.specifier[:1] == ">" and pin.package not in site.versions
    return f"python -m pip install {'--upgrade ' * upgrade}'{_bounded(pin)}'"


def _bounded(pin: SkewPin) -> str:
    """pip takes the newest release in a range, and a new major version would break other code."""
    newest, lowest = newest_measured(pin.package), re.fullmatch(r">=?(\d+)[\d.]*", pin.specifier)
    own_choice = pin.basis != "stated" and not moves_torch(pin.package)
    if own_choice and newest and lowest and newest.major > int(lowest[1]):
        return f"{pin.requirement},<{int(lowest[1]) + 1}"
    return pin.requirement


def _tied_to_torch(package: str) -> bool:
    facts = facts_of(package)
    return package in ("torch", "triton") or facts.compiles_cuda or facts.on_torch_index


def _best(clash: Clash, site: SitePackages, case: Case) -> SkewPin | None:
    pins = find_pins(clash, site, case.reader)
    first = next(pins, None)
    if first and moves_torch(first.package):  # only a release that was read is worth more than it
        read = (
            p for p in islice(pins, 4) if p.basis == "newer-caller" and not moves_torch(p.package)
        )
        return next(read, first)
    return first


def _stated_versions(clash: Clash, case: Case) -> Iterator[tuple[str, str]]:
    """From pip's and conda's lists, and from lines such as `gradio version: 5.1.0`.

    Not from pip's warning of a conflict, since a later install may have replaced that version.
    """
    for name in filter(None, (clash.caller, clash.provider)):
        spelled = name.replace("-", "[-_.]")
        pattern = re.compile(
            rf"(?:^(?:\+ )?|(?<!but you )(?<!but youll )\b(?:have|using|on) )"
            rf"{spelled}(?:==| |:? ?version:? |: )v?(\d+\.\d[\w.+]*)"
            rf"|already satisfied: {spelled}\b\S* in .*\((\d[\w.+]*)\)$",
            re.IGNORECASE,
        )
        found = (pattern.search(line.text) for line in case.log.lines)
        versions = {(match[1] or match[2]).rstrip(".") for match in found if match}
        if len(versions) == 1 and parse_version(version := versions.pop()):
            yield name, version


def _edit(clash: Clash) -> str:
    return look_up("edit", f"{clash.module} {clash.name}".strip())


def _rewrite(clash: Clash) -> str:
    """The advice to change the calling code, and leave the packages as they are."""
    file = clash.file.replace("\\", "/").rpartition("-packages/")[2]
    place = f"`{file}`" if file else "the code"
    if file and clash.line:
        place = f"line {clash.line} of {place}"
    edit = _edit(clash)
    return f"change {place} to {edit}" if edit else f"update {place} for the installed version"


def _fix_without_pin(clash: Clash) -> str:
    caller, provider = clash.caller_name, clash.provider_name
    if clash.kind == "inside":
        return (
            f"the files of {provider} may come from two releases, or an old one is still loaded. "
            f"Run `pip install --force-reinstall --no-deps {provider}`, naming the version "
            "that you want, and start Python again"
        )
    if provider == PYTHON:
        newer = f"upgrade {caller}" if caller else _rewrite(clash)
        if clash.module.startswith("distutils"):
            return f"install `setuptools`, which provides `distutils` on Python 3.12, or {newer}"
        if python := look_up("python", f"{clash.module} {clash.name}".strip()):
            return f"use Python {python}, or {newer}"
        return f"{newer}, or use the version of Python that it was written for"
    if not caller:
        return (
            f"upgrade {provider}, unless the program is older than the installed release: "
            "then install the version that it was written for. If neither helps, reinstall "
            f"{provider}, and check that no file or folder of the project hides it. {_ASK}"
        )
    return (
        f"upgrade {caller} and {provider} together. If one of them is pinned, or has "
        f"no newer release, take the other back to a release from the same date. {_ASK}"
    )


def _fix(clash: Clash, pin: SkewPin | None, site: SitePackages, case: Case) -> str:
    if not pin or clash.kind == "inside":
        return _fix_without_pin(clash)
    caller, provider, rewrite = clash.caller_name, clash.provider_name, _rewrite(clash)
    install = f"install `{_bounded(pin)}`"
    if clash.kind == "absent" or pin.package != provider:
        return install
    if note := look_up("along", provider):
        install += f" ({note})"
    if provider == "triton" and caller in ("", "torch"):
        return (
            f"{install}. Each release of torch needs its own Triton, and on Linux "
            "`pip install torch==<the installed version>` brings that back"
        )
    unknown = pin.basis == "table" and provider not in site.versions
    downward = pin.specifier.startswith("<") or (unknown and "<" in pin.specifier)
    if moves_torch(pin.package):
        install += ", with the torch and companions that go with it, if that suits your GPU"
        if clash.instead or (downward and (_edit(clash) or pin.specifier[0] == "<")):
            newer = f"upgrade {caller}, or " if caller and not clash.instead else ""
            return (
                f"to leave torch as it is, {newer}{clash.instead or rewrite}. Otherwise {install}"
            )
        other = _other_caller(clash, site, case, "another" if downward else "an older")
        return f"{install}. To leave torch as it is, install {other}"
    if _tied_to_torch(provider) and not note:
        install += ", in a build for the installed torch"
    if clash.why:
        return f"{install}, or {clash.instead}" if clash.instead else install
    if downward and clash.compiled and not caller:
        return f"{install}, or upgrade the package that fails to import"
    if downward:
        other = f"upgrade {caller} if it has a newer release" if caller else rewrite
        return f"{install}, or {other}"
    if caller and pin.basis != "stated":
        older = _other_caller(clash, site, case, "an older")
        install = (
            f"if your project pins {provider}, keep it and install {older}. Otherwise {install}"
        )
    if unknown:
        install += f". If your {provider} is in that range already, reinstall it and restart Python"
    return install


def _other_caller(clash: Clash, site: SitePackages, case: Case, which: str) -> str:
    """The caller's release that goes with the installed provider, or the command that finds it."""
    if not clash.caller and (top := clash.caller_module.partition(".")[0]):
        return f"{which} release of {top}: `pip index versions <its package>` lists them"
    if not clash.caller:
        return (
            f"{which} release of the package that uses it. "
            "`envfix run --fix -- <your command>` finds the package and the release"
        )
    if case.reader and (version := older_caller(clash, site, case.reader)):
        return f"`{clash.caller}<={version}`, which is nearest in date to your {clash.provider}"
    if case.reader and site.folders:
        return f"{which} release of {clash.caller}: `pip index versions {clash.caller}` lists them"
    return (
        f"{which} release of {clash.caller}: `envfix diagnose --online --env <environment>` "
        f"names the one from the time of your {clash.provider}"
    )


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
