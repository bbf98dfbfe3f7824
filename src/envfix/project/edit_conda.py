"""Edit a conda environment: the pins go under `pip:`, which is made if there is none."""

from collections.abc import Callable

from ruamel.yaml.nodes import SequenceNode

from envfix.project.conda import outline, place_of
from envfix.project.edit_lines import LineEdits, led_by, uneditable_list
from envfix.project.entries import Requirements


def append_to_pip(edits: LineEdits, found: Requirements) -> Callable[[list[str]], None]:
    path = found.files[0]
    draft = edits.draft_of(path)
    lists = outline(path, draft.text)

    def append(lines: list[str]) -> None:
        items = lists.pip.value if isinstance(lists.pip, SequenceNode) else []
        if lists.dependencies.flow_style or (lists.pip and getattr(lists.pip, "flow_style", False)):
            raise uneditable_list(place_of(path, lists.pip or lists.dependencies))
        lead = " " * lists.dependencies.start_mark.column + "- "
        inner = " " * max(2, lists.dependencies.start_mark.column) + lead
        # Without pip among its packages, conda may run that of another environment.
        has_pip = any(package.name == "pip" for package in found.conda)
        pip = [] if has_pip else ["pip"]
        if not lists.pip_key:
            section = [*led_by(lead, [*pip, "pip:"]), *led_by(inner, lines)]
            edits.insert_after(draft, lists.conda[-1].end_mark.index, section)
            return
        edits.above(place_of(path, lists.pip_key), pip)
        if items:
            edits.above(place_of(path, items[0]), lines)
        else:
            edits.insert_after(draft, lists.pip_key.end_mark.index, led_by(inner, lines))

    return append
