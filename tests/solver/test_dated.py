"""Which releases a dated lock can move to, so as not to compile a package."""

from dataclasses import replace

import pytest
from hosts import host
from packaging.tags import parse_tag
from packaging.version import Version

from envfix.index.pages import Release, Wheel
from envfix.model.versions import MajorMinor
from envfix.solver.dated import has_wheel

LINUX = replace(host("H100"), glibc=MajorMinor(2, 28))
ARM_WINDOWS = replace(LINUX, os="windows", arch="aarch64", glibc=None)


@pytest.mark.parametrize(
    ("tag", "machine", "python", "installs"),
    [
        ("cp311-cp311-manylinux2014_x86_64", LINUX, "3.11", True),
        ("cp39-abi3-manylinux_2_28_x86_64", LINUX, "3.11", True),
        ("py2.py3-none-any", LINUX, "3.11", True),
        ("cp311-cp311-manylinux_2_34_x86_64", LINUX, "3.11", False),
        ("cp312-abi3-manylinux_2_28_x86_64", LINUX, "3.11", False),
        ("cp313-cp313-manylinux_2_28_x86_64", LINUX, "3.13t", False),
        ("cp311-cp311-win_amd64", ARM_WINDOWS, "3.11", False),
        ("cp311-cp311-win_arm64", ARM_WINDOWS, "3.11", True),
    ],
)
def test_only_a_wheel_that_the_target_can_install_counts(tag, machine, python, installs):
    wheel = Wheel("a.whl", "", Version("1"), parse_tag(tag), None)
    assert has_wheel(Release(Version("1"), [wheel]), machine, python) == installs
