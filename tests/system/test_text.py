"""Dependency files are short and full of punctuation, which misleads a guess at their encoding."""

import random

import pytest

from envfix.system.text import decode

SHORT = [
    ".\n",
    "#\n",
    "-e .[a]\n",
    "runpod~=1.7.0\n",
    "3.11\n",
    "torch # \u2705\n",
    "-e ./donn\u00e9es\n",
    "-r \u4f9d\u8d56.txt\n",
    "# \u2192\ntorch==2.5.1\nnumpy\n",
    "torch # \u22652 \U0001f680\n",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", SHORT)
def test_a_short_file_reads_as_it_was_written(text, encoding):
    assert decode(text.encode(encoding)) == text


def test_any_few_requirements_in_utf_8_read_as_they_were_written():
    pick = random.Random(0).choice
    names = ["av", "jax[cuda12]", "runpod", "-e .", "ruamel.yaml", "./caf\u00e9", "a_b-c"]
    clauses = ["", "~=1.7.0", "==0.0.1.*", ">=1,<2,!=1.5.*", "<2;os_name=='nt'"]
    comments = ["", " #", " # \u2705", " # \u6a21\u578b", " # ---", " # \u201cx\u201d"]
    for _ in range(500):
        lines = (pick(names) + pick(clauses) + pick(comments) for _ in range(pick([1, 1, 2, 3])))
        text = "\n".join(lines) + pick(["", "\n"])
        assert decode(text.encode()) == text
