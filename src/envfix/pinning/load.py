"""Read a project for some hosts: choose its file, its Python, and the extra that holds torch."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from envfix.catalog.packages import torch_family
from envfix.errors import InputError
from envfix.model.finding import Finding
from envfix.model.host import Host
from envfix.pinning.view import CUDA_OR_CPU, ProjectForPlatform, is_for_other_vendor
from envfix.project import markers
from envfix.project.discover import dependency_file, python_version_file, with_neighbours
from envfix.project.entries import listing
from envfix.project.pythons import python_for
from envfix.project.requirements import read_project, split_sections
from envfix.project.torch_index import torch_url


def load(
    path: Path,
    hosts: Sequence[Host],
    python: str | None,
    sections: Sequence[str] = (),
    texts: Mapping[Path, str] | None = None,
) -> ProjectForPlatform:
    """`python` gives way to the nearest version that the project allows."""
    path, named = split_sections(path)
    path, sections = dependency_file(path), [canonicalize_name(s) for s in (*named, *sections)]
    found = with_neighbours(path, read_project(path, sections, texts))
    notes = []
    preferred = python or python_version_file(path.parent) or f"3.{sys.version_info.minor}"
    project = ProjectForPlatform(path, found, hosts, python_for(found, preferred), sections)
    if not sections and (section := _torch_section(project)):
        project = replace(
            project, found=read_project(path, [section], texts), chosen_sections=[section]
        )
        summary = f"the extra or group `{section}` chooses torch's build, so install with it"
        notes.append(Finding("section", "none", "note", summary))
    if python and python != project.python:
        summary = f"`{path}` does not allow Python {python}, so envfix took Python {project.python}"
        notes.append(Finding("project-python", "toolchain", "warning", summary))
    return replace(project, found=replace(project.found, notes=[*project.found.notes, *notes]))


def _torch_section(project: ProjectForPlatform) -> str | None:
    """The extra or group that must be selected for torch, or its index, to be named at all.

    Those for AMD's and Intel's GPUs are passed over.
    """
    found = project.found
    if project.explicit_sources("torch"):
        return None
    other_vendors = {entry.section for entry in found.optional if is_for_other_vendor(entry)}
    other_vendors |= {
        source.section
        for source in found.sources
        if (page := torch_url(source.url)) and not CUDA_OR_CPU.match(page.channel or "cpu")
    }
    passed_over = {"", *other_vendors}
    sources = [s for s in found.sources if s.package == "torch" and s.section not in passed_over]
    sources = [source for source in sources if markers.holds(source.marker, project.where)]
    on_gpu = any(host.gpus for host in project.hosts)
    prefix = "cu" if on_gpu else "cpu"
    suited = [s.section for s in sources if project.channel_of(s.url).startswith(prefix)]
    sections = suited or [source.section for source in sources]
    if not sections and not any(entry.name in torch_family() for entry in project.required):
        applying = [e for e in found.optional if markers.holds(e.marker, project.where)]
        applying = [entry for entry in applying if entry.section not in other_vendors]
        sections = [e.section for e in applying if e.name == "torch"]
        sections = sections or [e.section for e in applying if e.name in torch_family()]
    sections = list(dict.fromkeys(sections))
    if len(sections) > 1:
        raise InputError(
            f"`{project.path}` names torch or its family in several extras or groups: "
            f"{listing(sections, most=20)}",
            f"name the one that you install, as in `'{project.path}[NAME]'`",
            {"sections": sections},
        )
    return sections[0] if sections else None
