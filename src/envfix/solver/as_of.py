"""Rank the releases of torch and its companions by a date. No I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta, timezone

from packaging.version import Version

from envfix.catalog.release_dates import release_dates
from envfix.errors import InputError
from envfix.model.plan import OLDEST_PYTHON_MINOR
from envfix.model.versions import python_minor

_TIME_TO_GET_WHEELS = timedelta(days=450)


def today() -> date:
    return datetime.now(timezone.utc).date()


def parse_day(text: str) -> date:
    """Read `--as-of`."""
    try:
        day = today() if text == "latest" else datetime.strptime(text, "%Y-%m-%d").date()
    except ValueError:
        raise InputError(
            f"`--as-of {text}` is not a date", "write it as in `--as-of 2023-04-15`, or `latest`"
        ) from None
    if day.year < 2008:
        raise InputError(f"`--as-of {text}` is earlier than Python 3")
    return min(day, today())


def python_day(python: str) -> date:
    """By when that Python had come out."""
    return date(2011 + python_minor(python), 11, 1)


def python_of_day(day: date | None, own: str) -> str:
    """The newest Python for which most packages had wheels. envfix's `own` saves a download."""
    if not day:
        return own
    then = day - _TIME_TO_GET_WHEELS
    minor = then.year - 2012 + (then.month >= 10)  # a new Python comes out each October
    return own if python_minor(own) <= minor else f"3.{max(minor, OLDEST_PYTHON_MINOR)}"


@dataclass(frozen=True)
class AsOf:
    day: date
    preferred: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The versions of a lock or of a loosened pin, oldest first. They outrank the date."""

    def target(self, name: str) -> Version | None:
        """The release to stay near. None if that is simply the newest."""
        if name in self.preferred:
            return Version(self.preferred[name][-1])
        days = release_dates(name)
        if self.day >= max(days.values(), default=self.day):
            return None
        return max((v for v, day in days.items() if day <= self.day), default=Version("0"))

    def is_later(self, name: str, version: Version) -> bool:
        target = self.target(name)
        return target is not None and version > target

    def ordered(self, name: str, versions: Iterable[Version]) -> list[Version]:
        """The target and the earlier releases, going back; then the later ones, going on."""
        target, ascending = self.target(name), sorted(set(versions))
        earlier = [version for version in ascending if target is None or version <= target]
        return [*reversed(earlier), *ascending[len(earlier) :]]
