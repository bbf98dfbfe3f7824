"""The files of a venv recipe, which every other format has too."""

from collections.abc import Mapping
from typing import Any

from envfix.extensions.script import BUILD_SCRIPT, build_script
from envfix.index.requirement_lines import hashed_lines, source_lines
from envfix.model.plan import Plan
from envfix.recipes.extensions import uses_builder
from envfix.recipes.facts import smoke_test_uses_gpu
from envfix.recipes.folder import PLAN_FILE, REQUIREMENTS_FILE, SOURCES_FILE
from envfix.recipes.templates import fill, host_check, json_text, shipped
from envfix.smoke.script import frameworks_of, smoke_script


def render_venv(plan: Plan, pylock: str, support: Mapping[str, Any]) -> dict[str, str]:
    """File name -> text. With `support`, `setup.sh` checks the GPUs before it downloads."""
    sources = source_lines(plan.packages)
    values = {
        "plan": plan,
        "hashed": hashed_lines(plan.packages),
        "sources": sources,
        "compiles": [package.name for package in plan.packages if uses_builder(package)],
        "venv_steps": shipped("environment/venv_steps.py"),
        "settings_steps": shipped("environment/settings_steps.py"),
        "uses_gpu": smoke_test_uses_gpu(plan),
        "host_check": support and host_check(support),
    }
    names = [REQUIREMENTS_FILE, "setup.sh", *([SOURCES_FILE] if sources else [])]
    return {
        **{name: fill(f"venv/{name}", **values) for name in names},
        "pylock.toml": pylock,
        "smoke.py": smoke_script(frameworks_of(plan.stack)),
        **({BUILD_SCRIPT: build_script()} if values["compiles"] else {}),
        PLAN_FILE: json_text(plan.to_json()),
    }
