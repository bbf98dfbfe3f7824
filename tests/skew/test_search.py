"""Finding a release by reading small wheels on a loopback index."""

import io
import json
import zipfile
from datetime import date
from types import SimpleNamespace

import pytest
from fake_index import DefaultIndex, wheel
from packaging.version import Version

from envfix.index.settings import choose_indexes
from envfix.refresh.names import measure_names
from envfix.skew.clash import Clash
from envfix.skew.contents import WheelContents
from envfix.skew.pins import find_pins, older_caller
from envfix.skew.releases import ReleaseReader
from envfix.skew.site import SitePackages


@pytest.fixture(scope="module")
def index():
    """`Lid` is in jars 1.10 to 1.29. pantry stops using it in 3."""
    server = DefaultIndex()
    server.ranges = True
    for minor in range(40):
        source = "class Lid:\n    pass\n" if 10 <= minor < 30 else "size = 1\n"
        files = {"jars/__init__.py": "from ._parts import *\n", "jars/_parts.py": source}
        server.add("jars", f"1.{minor}", files=files)
    for major in range(1, 6):
        source = "from jars import Lid\n" if major < 3 else "import jars\n"
        server.add("pantry", f"{major}.0", files={"pantry/__init__.py": source})
    yield server
    server.close()


def pins(index, name="Lid", **versions):
    clash = Clash("name", "jars", "jars", name, caller="pantry", caller_module="pantry")
    reader = ReleaseReader(choose_indexes(index.url), "3.11")
    return find_pins(clash, SitePackages(versions), reader)


@pytest.mark.parametrize(
    ("installed", "expected"),
    [({"jars": "1.39"}, "jars<=1.29"), ({"jars": "1.2"}, "jars>=1.10"), ({}, "jars<=1.29")],
)
def test_bisection_finds_the_nearest_release_with_the_name(index, installed, expected):
    index.requests.clear()
    assert next(pins(index, **installed)).requirement == expected
    assert len([path for path in index.requests if path.endswith(".whl")]) <= 12


def test_a_newer_caller_is_the_other_way_out(index):
    found = [pin.requirement for pin in pins(index, jars="1.39", pantry="1.0")]
    assert found == ["jars<=1.29", "pantry>=3.0", "pantry>=5.0"]


@pytest.mark.parametrize(("pantry", "expected"), [("5.0", Version("2.0")), ("2.0", None)])
def test_the_older_caller_is_of_the_providers_date(pantry, expected):
    day = date(2024, 3, 1)
    reader = SimpleNamespace(
        day_of=lambda *release: {("jars", Version("1.2")): day}[release],
        as_of=lambda *wanted: {("pantry", day): Version("2.0")}[wanted],
    )
    clash = Clash("name", "jars", "jars", "Lid", caller="pantry")
    assert older_caller(clash, SitePackages({"jars": "1.2", "pantry": pantry}), reader) == expected


def test_a_caller_that_is_older_than_its_provider_is_not_moved_up_by_date():
    """huggingface-hub 0.20.3 lacks the name, although it came after this release of the caller."""
    days = {"huggingface-hub": date(2024, 1, 22), "pantry": date(2023, 1, 1)}
    releases = {"huggingface-hub": ["0.20.3", "0.21.4"], "pantry": ["1.0"]}
    reader = SimpleNamespace(
        day_of=lambda package, version: days[package],
        as_of=lambda package, day: Version("2.0") if package == "pantry" else None,
        usable=lambda package: [SimpleNamespace(version=Version(v)) for v in releases[package]],
        every=lambda package: [],
        nearest=lambda *search: None,
    )
    name = "split_torch_state_dict_into_shards"
    clash = Clash("name", "huggingface-hub", "huggingface_hub", name, caller="pantry")
    site = SitePackages({"huggingface-hub": "0.20.3", "pantry": "1.0"})
    assert [pin.requirement for pin in find_pins(clash, site, reader)] == [
        "huggingface-hub>=0.21.4"
    ]


def test_a_name_that_no_release_has_gives_no_pin(index):
    assert not list(pins(index, "Cork", jars="1.39"))


def test_the_table_is_measured_and_then_only_extended(index, tmp_path):
    (tmp_path / "names").mkdir()
    table = tmp_path / "names/jars.json"
    table.write_text(json.dumps({"since": "1.9", "read": "jars", "releases": []}))
    rows = [{"package": "jars", "modules": "jars pots", "basis": "recalled"}]
    (tmp_path / "imports.json").write_text(json.dumps({"packages": rows}))
    reader = ReleaseReader(choose_indexes(index.url))
    assert list(measure_names(tmp_path, reader)) == ["jars", "jars"]
    changed = [row for row in json.loads(table.read_text())["releases"] if len(row) > 1]
    assert [(row["version"], row["added"], row["removed"]) for row in changed] == [
        ("1.10", {"jars": "Lid"}, {"jars": "size", "jars._parts": "size"}),
        ("1.30", {"jars": "size"}, {"jars": "Lid", "jars._parts": "Lid"}),
    ]
    assert json.loads((tmp_path / "imports.json").read_text())["packages"][0]["modules"] == "jars"
    assert list(measure_names(tmp_path, reader)) == []


def test_members_are_followed_when_their_class_moves_or_inherits_them(tmp_path):
    releases = [
        {"pots/a.py": "class Pot:\n    def fill(self, fast): ...\n    def wash(self): ...\n"},
        {
            "pots/b.py": "class Base:\n    def wash(self): ...\n"
            "class Pot(Base):\n    def fill(self, slowly): ...\n"
        },
    ]
    server = DefaultIndex()
    for number, files in enumerate(releases):
        server.add("pots", f"0.1.{number}", files={"pots/__init__.py": "", **files})
    (tmp_path / "names").mkdir()
    table = tmp_path / "names/pots.json"
    table.write_text(json.dumps({"since": "0", "digits": 3, "members": "pots.**", "releases": []}))
    (tmp_path / "imports.json").write_text('{"packages": []}')
    list(measure_names(tmp_path, ReleaseReader(choose_indexes(server.url))))
    server.close()
    assert json.loads(table.read_text())["releases"][1] == {
        "version": "0.1.1",
        "added": {"": "pots.b", "pots.b": "Pot.fill(slowly)"},
        "removed": {"": "pots.a", "pots.a": "Pot.fill(fast)"},
    }


SOURCES = {
    "jars/__init__.py": (
        '"""\nclass Ghost:\n"""\n'
        "if TYPE_CHECKING:\n    from .glass import Jar as Pot\n"
        "try:\n    from ._native import *\nexcept ImportError:\n    pass\n"
    ),
    "jars/_native.pyi": "def seal() -> None: ...\n",
    "jars/glass.py": (
        "class Base:\n    def __init__(self):\n        self.weight = 1\n\n"
        "class Jar(Base):\n    @renamed('cap')\n    def close(\n        self, lid\n    ):\n"
        "        inner = 1\n"
    ),
}


@pytest.mark.parametrize(
    ("name", "there"),
    [
        *(
            (n, True)
            for n in ("Pot", "seal", "glass", "Pot.weight", "Pot.close(lid)", "Pot.close(cap)")
        ),
        *((n, False) for n in ("Ghost", "Jar", "inner", "Pot.height", "Pot.close(cork)")),
    ],
)
def test_names_are_followed_through_imports_stubs_and_base_classes(name, there):
    archive = zipfile.ZipFile(io.BytesIO(wheel("jars", "1", files=SOURCES)[1]))
    assert WheelContents(archive).has("jars", name) == there
