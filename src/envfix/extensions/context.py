"""The builder as envfix itself runs it: with its own uv, and the user's index settings."""

from collections.abc import Callable
from pathlib import Path

from envfix.extensions.parts.cache import cache_folder
from envfix.extensions.parts.running import BuildContext, pip_settings
from envfix.index.settings import Indexes
from envfix.index.uv import uv_executable


def build_context(python: Path, indexes: Indexes, progress: Callable[[str], None]) -> BuildContext:
    environ = pip_settings(indexes.environ, None)
    environ |= {"PIP_INDEX_URL": indexes.configured} if indexes.configured else {}
    return BuildContext(
        python.absolute(), cache_folder(environ), environ, uv_executable(), progress
    )
