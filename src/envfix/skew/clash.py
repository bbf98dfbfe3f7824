"""Read a clash from a traceback: the caller uses something that the provider does not have."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from envfix.catalog.imports import is_well_known, standard_modules
from envfix.catalog.names import MemberChange, member_changes
from envfix.skew.breaks import breaks_in
from envfix.skew.members import PROJECT, argument_added, suspect_of
from envfix.skew.site import SitePackages
from envfix.skew.tracebacks import Frame, Raised, read_tracebacks

PYTHON = "python"
"""The provider of the standard library's modules."""
ClashKind = Literal["absent", "module", "name", "member", "signature", "stated", "inside"]
"""What is lacking: a whole package, a module, a module's name, a class's member, or a function's
argument. With `stated`, a range of releases is known. With `inside`, a package lacks its own."""

_MODULE = re.compile(r"No module named '?([\w.]+)")
_NOT_A_PACKAGE = re.compile(r"([\w.]+)'? is not a package")
_NAME = re.compile(
    r"cannot import name '?(?P<name>\w+)'? from (?:partially initialized module )?"
    r"'?(?P<module>[\w.]+)'?(?: \(most likely[^)]*\))?(?: \((?P<path>.*?\.\w+)\))?"
)
_ATTRIBUTE = re.compile(r"module '?(?P<module>[\w.]+)'? has no attribute '?(?P<name>\w+)(?P<path>)")
_MEMBER = re.compile(r"\b(?:(\w+)'? object|type object '?(\w+)'?) has no attribute '?(\w+)")
_SIGNATURE = re.compile(
    r"(?:<locals>\.)?((?:\w+\.)?\w+)\(\)(?: got an unexpected keyword argument '?(\w+)"
    r"| takes (?:from )?\w+ .*given| missing \d+ required| got multiple values"
    r"|: incompatible (?:function|constructor) arguments)"
)
_IMPORT = re.compile(r"^\s*(?:from ([a-zA-Z_][\w.]*) import|import ([\w.]+))", re.MULTILINE)
_ONE_IMPORT = re.compile(r"from \w[\w.]* import [\w, ]*\w|import [\w.]+(?: as \w+)?")
_MACHINERY = {"__getattr__", "__getattribute__", "_get_module", "import_module"}
_RELAY = re.compile(r"^torch\.(?:nn\.modules\.module|utils)|^accelerate\.hooks|:.*__getattr")
"""Frames that only hand a call on."""
_WRAPPERS = {"ChildFailedError", "CalledProcessError", "ProcessExitedException"}
_RERAISED = {"ImportError", "ModuleNotFoundError", "AttributeError", "RuntimeError", "Exception"}
_ALIASES = {"np": "numpy", "nn": "torch", "F": "torch", "tf": "tensorflow"}
_ALIASES |= {"pd": "pandas", "gr": "gradio", "pl": "pytorch_lightning"}
_BUILT_IN = {"NoneType", "str", "list", "dict", "tuple", "int", "float", "bool", "function", "set"}


@dataclass(frozen=True)
class Clash:
    kind: ClashKind
    provider: str | None
    """The distribution that lacks something. None when it is not known."""
    module: str = ""
    name: str = ""
    """Such as `HfFolder`, `Cache.seen_tokens` or `Client.__init__(proxies)`."""
    specifier: str = ""
    """The provider's releases that would work, when the message says so."""
    compiled: bool = False
    caller: str | None = None
    """The distribution that asked. None for the project's own code, or when it is not known."""
    caller_module: str = ""
    """Empty unless the calling file is installed."""
    why: str = field(default="", compare=False)
    """What changed, where the missing name alone does not tell it."""
    instead: str = field(default="", compare=False)
    """A cure that leaves the provider as it is."""
    guessed: bool = field(default=False, compare=False)
    """Only the likeness of a name points to the provider."""
    file: str = field(default="", compare=False)
    line: int | None = field(default=None, compare=False)
    source: str = field(default="", compare=False)
    importing: str = field(default="", compare=False)
    """The module whose import failed. Empty if the failure came after the imports."""
    statement: str = field(default="", compare=False)
    """The project's own import statement that failed, if it is on one line."""

    @property
    def caller_name(self) -> str:
        """The distribution, or else its top module. Empty for the project's own code."""
        return self.caller or self.caller_module.partition(".")[0]

    @property
    def provider_name(self) -> str:
        return self.provider or self.module.partition(".")[0]

    @property
    def missing(self) -> str:
        """The missing thing, as it is called in a sentence."""
        function, _, keyword = self.name.removesuffix(")").partition("(")
        function = function.removesuffix(".__init__")
        if keyword:
            return f"the argument `{keyword}` of `{function}`"
        if self.kind in ("name", "stated") and self.name.isidentifier():
            return f"`{self.module}.{self.name}`"
        return f"`{function}`" if function else f"the module `{self.module}`"

    def parties(self, versions: Mapping[str, str]) -> tuple[str, str]:
        """The caller and the provider, as they are called in a sentence."""

        def named(name: str) -> str:
            return f"{name} {versions.get(name, '')}".strip()

        caller, provider = self.caller_name, self.provider_name
        script = re.split(r"[\\/]", self.file)[-1]
        if provider == PYTHON:
            provider = "this version of Python"
        elif provider:
            provider = named(provider) if provider in versions else f"the installed {provider}"
        return (
            named(caller) if caller else f"`{script}`" if script else "the program",
            provider or "the package that defines it",
        )

    def to_json(self) -> dict[str, Any]:
        keys = ("kind", "provider", "caller", "module", "name", "specifier", "file", "line")
        return {key: getattr(self, key) or None for key in keys}

    def describe(self, versions: Mapping[str, str]) -> str:
        caller, provider = self.parties(versions)
        if self.why:
            return self.why
        if self.kind == "absent":
            return f"{caller} imports `{self.module}`, which is not installed"
        if self.kind == "inside":
            return f"{caller} fails in its own code, which looks for {self.missing}"
        if self.compiled:
            return (
                f"{caller} was compiled for `{self.provider}{self.specifier}`, not for {provider}"
            )
        if self.kind == "stated" and not self.name:
            found = f", and {provider} is installed" if self.provider in versions else ""
            return f"{caller} needs `{self.provider}{self.specifier}`{found}"
        if self.kind == "signature" and "(" not in self.name:
            return f"{caller} calls {self.missing} with arguments that {provider} does not accept"
        return f"{caller} uses {self.missing}, which {provider} does not have"


def read_clash(text: str, site: SitePackages) -> Clash | None:
    """The clash behind the last traceback in `text`, if there is one."""
    own = [raised for raised in read_tracebacks(text) if raised.type not in _WRAPPERS]
    return clash_of(own[-1], site) if own else None


def clash_of(raised: Raised, site: SitePackages) -> Clash | None:
    """An exception's cause comes first, since a lazy import hides it behind a vaguer message."""
    chain = [raised]
    while cause := chain[0].cause:
        chain.insert(0, cause)
    frames = [frame for link in reversed(chain) for frame in link.frames]
    found = []
    for link, following in zip(chain, [*chain[1:], None], strict=True):
        own = [frame for frame in link.frames if not frame.standard]
        lacking, stated = _lacking(link, own, site), _stated(link, site)
        if stated and lacking and not stated.why:
            stated = replace(stated, module=lacking.module, name=lacking.name)
        if clash := stated or lacking:
            clash = _with_caller(clash, own, frames, site)
            # Code tries an import and falls back on something else, which may fail in its turn.
            caught = following and following.handled
            if not (following and caught) or (
                clash.kind != "inside" and following.type in _RERAISED
            ):
                found.append(clash)
    # A stated range is the caller's own word on what it needs.
    return min(found, key=lambda c: (c.kind != "stated", c.provider is None), default=None)


def _stated(raised: Raised, site: SitePackages) -> Clash | None:
    for row in breaks_in(raised):
        provider: str = canonicalize_name(row.provider)
        provider = {"pytorch": "torch"}.get(provider, provider)
        text = row.specifier
        # Before 2.0, mmcv's messages also call its full build by the plain name.
        if provider == "mmcv" and provider not in site.versions and re.search(r"<=?1\.", text):
            provider += "-full"
        # A package that is not installed cannot be what broke the program.
        possible = not (site.folders and text) if row.why else is_well_known(provider)
        with contextlib.suppress(InvalidSpecifier):
            wanted, installed = SpecifierSet(text), site.versions.get(provider)
            unmet = not wanted.contains(installed, prereleases=True) if installed else possible
            if unmet:
                clash = Clash("stated", provider, specifier=text, compiled=row.compiled)
                return replace(clash, why=row.why, instead=row.instead)
    return None


def _lacking(raised: Raised, frames: list[Frame], site: SitePackages) -> Clash | None:
    # A lazy import repeats its cause on the second line.
    message = " ".join(raised.lines[: 2 if "following error" in raised.lines[0] else 1])
    # Before 3.7, Python does not say which module lacks the name.
    bare = re.fullmatch(r"cannot import name '?\w+'?", message)
    if bare and frames and (source := re.match(r"from (\w[\w.]*) import", frames[-1].source)):
        message += f" from {source[1]}"
    if found := _NAME.search(message) or _ATTRIBUTE.search(message):
        module, provider = found["module"], _provider(found["module"], site)
        if _is_local(provider, Frame(found["path"] or ""), message):
            return None
        return Clash("name", provider, module, found["name"])
    if found := _MODULE.search(message):
        module, provider = found[1], _provider(found[1], site)
        # A single file with a package's name is the project's, and hides that package.
        if (file := _NOT_A_PACKAGE.search(message)) and not (provider and "." in file[1]):
            return None
        partly = "." in module and (provider or not site.folders)
        there = provider == PYTHON or provider in site.versions or (partly and not site.folders)
        return Clash("module" if there and provider else "absent", provider, module)
    if (found := _MEMBER.search(message)) and (owner := found[1] or found[2]) not in _BUILT_IN:
        clash = _defined("member", f"{owner}.{found[3]}", frames, site)
        return clash if clash.provider else None
    if raised.type == "TypeError" and (found := _SIGNATURE.search(message)):
        name = found[1]
        called = re.search(r"\b([A-Z]\w+)\(", frames[-1].source) if frames else None
        if name == "__init__" and called:  # before 3.10, Python leaves the class out
            name = f"{called[1]}.{name}"
        if not found[2] and (known := _positional(name, message, frames, site)):
            return known
        clash = _defined("signature", f"{name}({found[2]})" if found[2] else name, frames, site)
        return clash if clash.provider or (frames and frames[-1].module) else None
    return None


def _is_local(provider: str | None, file: Frame, message: str) -> bool:
    """Whether the module that lacks a name is the project's own, even if its name is taken."""
    if "consider renaming" in message:
        return True
    if provider == PYTHON:
        hidden = file.path.endswith(".py") and not file.standard
        return hidden or "partially initialized" in message
    return not file.module and bool(file.path or not provider)


def _provider(module: str, site: SitePackages) -> str | None:
    return PYTHON if module.partition(".")[0] in standard_modules() else site.owner(module)


def _defined(kind: ClashKind, name: str, frames: list[Frame], site: SitePackages) -> Clash:
    """The message names a class or a function but no module, so look for its home."""
    head = re.split(r"[.(]", name)[0]
    last = frames[-1] if frames else Frame("")
    through = re.search(rf"\b(\w+)(?:\.\w+)*\.{head}\(", last.source)
    named = [_ALIASES.get(through[1], through[1])] if through else []
    if last.function.rpartition(".")[2] == head:  # a compiled function has a frame of its own
        named.append(last.module.partition(".")[0])
    words = head.strip("_").split("_")
    named += ["_".join(words[:count]) for count in range(len(words) - 1, 0, -1)]
    named = [top for top in named if top and site.owner(top)]
    passed = [frame.module.partition(".")[0] for frame in reversed(frames) if frame.module]
    imported = [top for frame in frames[:-4:-1] for top in _imported_by(frame, head, site)]
    module = site.defining(head, dict.fromkeys([*named, *imported, *passed]))
    near = {owner for top in {*named, *imported, *passed} if (owner := site.owner(top))}
    if not module and (known := _measured(kind, name, near, frames, site)):
        return known
    module = module or next(iter(named), "")
    return Clash(kind, site.owner(module) if module else None, module, name)


def _measured(
    kind: ClashKind, name: str, near: set[str], frames: list[Frame], site: SitePackages
) -> Clash | None:
    """From the table of changed names."""
    if kind == "signature" and "(" not in name:
        return None
    asking = _asking(frames, site)[0]
    if not (suspect := suspect_of(name, near, asking, site.versions if site.folders else ())):
        return None
    change, guessed = suspect.change, not suspect.sure
    if not suspect.outgrown:
        return Clash(kind, change.package, change.module, change.name, guessed=guessed)
    if "(" in name:
        return replace(_passes_more(change, name.partition("(")[0]), guessed=guessed)
    owner, _, member = name.rpartition(".")
    what = f"looks for `{member}` in `{owner}`, which was made for an earlier release"
    return replace(_since(change, what), guessed=guessed)


def _positional(name: str, message: str, frames: list[Frame], site: SitePackages) -> Clash | None:
    """A call with too many or too few arguments, because a package has added a parameter."""
    asking, call = _asking(frames, site)
    if lacking := re.search(r"missing 1 required positional argument: '?(\w+)", message):
        wanted = f"{name}({lacking[1]})"
        changes = member_changes(wanted.rpartition(".")[2], site.versions if site.folders else ())
        for change in (c for c in changes if c.added and c.name == wanted and "." in name):
            what = f"has the parameter `{lacking[1]}` in `{name}`, and the call leaves it out"
            return replace(_since(change, what), guessed=True)
    elif " takes " in message and asking and "__init__" not in name:
        added = argument_added(name.rpartition(".")[2], asking, call)
        return _passes_more(added, name) if added else None
    return None


def _asking(frames: list[Frame], site: SitePackages) -> tuple[str | None, str]:
    """The package that made the failing call, and its line of source."""
    for frame in reversed(frames):
        if not _RELAY.search(f"{frame.module}:{frame.function}"):
            return site.owner(frame.module) if frame.module else PROJECT, frame.source
    return None, ""


def _passes_more(change: MemberChange, function: str) -> Clash:
    keyword = change.name.removesuffix(")").partition("(")[2]
    what = f"passes `{keyword}` to `{function}`, which was written for an earlier release"
    instead = f"add the parameter `{keyword}=None` to `{function}`"
    return replace(_since(change, what), instead=instead)


def _since(change: MemberChange, what: str) -> Clash:
    why = f"since {change.series}, {change.package} {what}"
    return Clash("stated", change.package, specifier=f"<{change.series}", why=why)


def _imported_by(frame: Frame, name: str, site: SitePackages) -> list[str]:
    """The packages that the frame's file imports, first the one that it takes `name` from."""
    try:
        wanted = site.folders and frame.path.endswith(".py") and Path(frame.path).is_file()
        text = Path(frame.path).read_text("utf-8", "replace") if wanted else ""
    except (OSError, ValueError):
        return []
    direct = re.findall(rf"^\s*from (\w+)[\w.]* import (?:\([^)]*|.*)\b{name}\b", text, re.M)
    return [*direct, *((a or b).partition(".")[0] for a, b in _IMPORT.findall(text))]


def _with_caller(clash: Clash, own: list[Frame], every: list[Frame], site: SitePackages) -> Clash:
    asking = [frame for frame in own if frame.function.rpartition(".")[2] not in _MACHINERY]
    owners = {f.module: site.owner(f.module) for f in asking[-12:] if f.module}
    others = [f for f in asking if not clash.provider or owners.get(f.module) != clash.provider]
    if clash.kind in ("name", "module") and asking and others[-1:] != asking[-1:]:
        clash, others = replace(clash, kind="inside"), asking
    frame = others[-1] if others else Frame("")
    return replace(
        clash,
        caller=site.owner(frame.module) if frame.module else None,
        caller_module=frame.module,
        file=frame.path,
        line=frame.line,
        source=frame.source,
        importing=_importing(clash, every),
        statement=_statement(every),
    )


def _importing(clash: Clash, frames: list[Frame]) -> str:
    """The outermost installed module whose body was running, or else the one that is missing."""
    for outer, frame in pairwise([Frame(""), *frames]):
        started = outer.function == "_run_code" or frame.module.endswith("__main__")  # `python -m`
        if frame.function == "<module>" and frame.module and not started:
            return frame.module
    return clash.module if clash.kind in ("absent", "module") else ""


def _statement(frames: list[Frame]) -> str:
    own = [frame for frame in frames if not frame.module and not frame.standard]
    source = own[-1].source.partition("#")[0].strip() if own else ""
    return source if _ONE_IMPORT.fullmatch(source) else ""
