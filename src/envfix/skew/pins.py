"""The pins that could settle a clash, best first. Each changes one package."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from typing import TYPE_CHECKING, Literal

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envfix.catalog.names import span_of
from envfix.model.versions import parse_version, release_of
from envfix.skew.clash import PYTHON, Clash
from envfix.skew.site import SitePackages

if TYPE_CHECKING:
    from envfix.skew.contents import WheelContents
    from envfix.skew.releases import ReleaseReader

PinBasis = Literal["stated", "table", "wheels", "date", "newer-caller"]


@dataclass(frozen=True)
class SkewPin:
    package: str
    specifier: str
    reason: str
    basis: PinBasis
    version: Version | None = None
    """The release in that range that is nearest to the installed one. Unknown offline."""

    @property
    def requirement(self) -> str:
        return self.package + self.specifier


def find_pins(
    clash: Clash,
    site: SitePackages,
    reader: "ReleaseReader | None" = None,
    as_of: date | None = None,
) -> Iterator[SkewPin]:
    """`as_of` is the date of the project's own code. The index is asked only as pins are taken."""
    pins = _PinSearch(clash, site, reader, as_of).pins() if reader else _offline(clash, site)
    seen = set()
    for pin in pins:
        if (pin.package, pin.version) not in seen:
            seen.add((pin.package, pin.version))
            yield pin


def older_caller(clash: Clash, site: SitePackages, reader: "ReleaseReader") -> Version | None:
    """The caller as of the installed provider's release date, if the installed caller is newer."""
    has, asks = _installed(site, clash.provider), _installed(site, clash.caller)
    day = reader.day_of(clash.provider, has) if clash.provider and has else None
    version = reader.as_of(clash.caller, day) if clash.caller and day else None
    return version if version and (not asks or version < asks) else None


def _offline(clash: Clash, site: SitePackages) -> Iterator[SkewPin]:
    provider, caller = clash.provider, clash.parties(site.versions)[0]
    if not provider or provider == PYTHON or clash.kind == "inside":
        return
    if clash.kind == "stated":
        basis: PinBasis = "table" if clash.why else "stated"
        yield SkewPin(provider, clash.specifier, clash.describe(site.versions), basis)
    elif span := span_of(provider, clash.module, clash.name, _installed(site, provider)):
        reason = f"{caller} uses {clash.missing}, which {provider} {span.history}"
        yield SkewPin(provider, span.specifier, reason, "table")
    elif clash.kind == "absent":
        yield SkewPin(provider, "", clash.describe(site.versions), "table")


def _installed(site: SitePackages, package: str | None) -> Version | None:
    version = site.versions.get(package or "", "")
    return release_of(version) if parse_version(version) else None


class _PinSearch:
    def __init__(
        self, clash: Clash, site: SitePackages, reader: "ReleaseReader", as_of: date | None
    ) -> None:
        self._clash, self._site, self._reader, self._as_of = clash, site, reader, as_of
        self._provider = "" if clash.provider == PYTHON else clash.provider or ""
        self._has, self._asks = _installed(site, self._provider), _installed(site, clash.caller)
        """The installed releases of the provider and of the caller."""
        self._who = clash.parties(site.versions)[0]

    def pins(self) -> Iterator[SkewPin]:
        clash = self._clash
        known = next(_offline(clash, self._site), None)
        known = known and self._placed(known)
        if known and (clash.kind == "stated" or (clash.kind == "absent" and self._holds(known))):
            yield known
        if clash.kind == "absent":
            return
        asked, provided = self._day(clash.caller, self._asks), self._day(self._provider, self._has)
        written = asked if clash.caller_module else self._as_of
        too_old = bool(written and provided and provided < written)
        if self._provider and clash.kind != "inside":
            dated = self._reader.as_of(self._provider, written) if written else None
            if clash.kind != "stated" and (clash.kind != "signature" or "(" in clash.name):
                if known and known.version and self._has:
                    too_old = known.version > self._has
                yield from self._having(too_old, [known.version if known else None, dated])
                yield from filter(None, [known])
            if dated and (not clash.specifier or dated in SpecifierSet(clash.specifier)):
                why = (
                    f"{self._who} dates from {written}, and the release of {self._provider} "
                    f"that goes with that day is {dated}"
                )
                yield from self._toward(self._provider, self._has, dated, why)
        if clash.caller and too_old and (older := older_caller(clash, self._site, self._reader)):
            why = f"{clash.caller} {older} is nearest in date to {self._provider} {self._has}"
            yield from self._toward(clash.caller, self._asks, older, why)
        if clash.caller and self._asks:
            yield from self._newer_caller(clash.caller, self._asks)

    def _day(self, package: str | None, version: Version | None) -> date | None:
        return self._reader.day_of(package, version) if package and version else None

    def _placed(self, pin: SkewPin) -> SkewPin | None:
        """None if no release in the pin's range can be installed."""
        releases = (release.version for release in self._reader.usable(pin.package))
        inside = list(SpecifierSet(pin.specifier).filter(releases))
        if not inside:
            return None
        return replace(pin, version=inside[0 if self._has and self._has < inside[0] else -1])

    def _holds(self, pin: SkewPin) -> bool:
        """The wheel is read before it is offered, so a wrong row in the table installs nothing."""
        for release in self._reader.every(pin.package):
            if release.version == pin.version and release.wheels:
                with self._reader.contents(release) as contents:
                    return contents.has(self._clash.module.partition(".")[0])
        return True

    def _having(self, upward: bool, likely: list[Version | None]) -> Iterator[SkewPin]:
        clash, start = self._clash, self._has

        def has(contents: "WheelContents") -> bool:
            return contents.has(clash.module, clash.name)

        readable = [r for r in self._reader.every(self._provider) if r.wheels]
        own = [r for r in readable if r.version == start] if start else readable[-1:]
        for release in own:
            with self._reader.contents(release) as contents:
                if has(contents) and start:
                    return  # the installed release seems to have it, so reading cannot tell
                upward = upward if start else has(contents)
        if not start and own:
            start = Version("0") if upward else own[0].version
        for up in (upward, not upward) if start else ():
            if start and (found := self._reader.nearest(self._provider, start, up, has, likely)):
                which = f"{self._provider} {found} is the {'first' if up else 'last'} release"
                reason = f"{self._who} uses {clash.missing}, and {which} that has it"
                specifier = f"{'>=' if up else '<='}{found}"
                yield SkewPin(self._provider, specifier, reason, "wheels", found)
                return

    def _toward(
        self, package: str, installed: Version | None, version: Version, why: str
    ) -> Iterator[SkewPin]:
        if version != installed:
            sign = "==" if not installed else ">=" if version > installed else "<="
            reason = f"{self._clash.describe(self._site.versions)}. {why}"
            yield SkewPin(package, f"{sign}{version}", reason, "date", version)

    def _newer_caller(self, caller: str, installed: Version) -> Iterator[SkewPin]:
        clash = self._clash
        word = (re.findall(r"\w+", clash.name or clash.module) or [""])[-1]
        used = re.compile(rf"\b{word}\b")

        def does_without(contents: "WheelContents") -> bool:
            return not used.search(contents.text(clash.caller_module))

        what = clash.describe(self._site.versions)
        if word and (found := self._reader.nearest(caller, installed, True, does_without)):
            reason = f"{what}. {caller} {found} no longer uses it"
            yield SkewPin(caller, f">={found}", reason, "newer-caller", found)
        for release in self._reader.usable(caller)[-1:]:
            if release.version > installed:
                reason = f"{what}. {release.version} is the newest release of {caller}"
                yield SkewPin(
                    caller, f">={release.version}", reason, "newer-caller", release.version
                )
