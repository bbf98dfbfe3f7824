"""A simulated index whose files have upload times."""

import pytest
from author import Author
from fake_index import DatedIndex, TorchIndex
from user import own_settings_only


@pytest.fixture
def pypi():
    index = DatedIndex()
    yield index
    index.close()


@pytest.fixture
def author(tmp_path, pypi):
    pytorch = TorchIndex(pypi)
    yield own_settings_only(Author(tmp_path / "work"), tmp_path, pypi, pytorch)
    pytorch.close()
