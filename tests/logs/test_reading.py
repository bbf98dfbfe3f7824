"""A log reads the same however it was saved, shipped or pasted."""

import bz2
import gzip
import json
import lzma
import random
import textwrap

import pytest
from logs.simulated import ECC, NO_KERNEL, OUT_OF_MEMORY, WATCHDOG, launcher, steps, traceback

from envfix.errors import InputError
from envfix.logs import diagnose_files, diagnose_text, source
from envfix.logs.patterns import Pattern
from envfix.logs.rules import rules

CRASH = "Epoch 1: 40%|\u2588\u2588   | 4/10\n" + traceback(NO_KERNEL, "[rank1]: ") + launcher(1)


def cause(tmp_path, data):
    (tmp_path / "job.log").write_bytes(data)
    return diagnose_files([tmp_path / "job.log"]).cause


SAVED = {
    **{name: CRASH.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "cp1252": CRASH.encode("cp1252", errors="replace") + b"caf\xe9\n",
    "gbk": CRASH.encode("gbk") + "\u8bad\u7ec3\u5931\u8d25\n".encode("gbk"),
    "a broken character": CRASH.encode() + b"\xe2\x96\n",
    "crlf": CRASH.replace("\n", "\r\n").encode(),
    "gzip": gzip.compress(CRASH.encode()),
    "gzip of utf-16": gzip.compress(CRASH.encode("utf-16")),
    "unfinished gzip": gzip.compress(CRASH.encode())[:-12],
    "bzip2": bz2.compress(CRASH.encode()),
    "bzip2 -1": bz2.compress(CRASH.encode(), 1),
    "xz": lzma.compress(CRASH.encode()),
    "hole of zeros": bytes(5000) + CRASH.encode(),
    "appended utf-16": b"the job has started on this machine" * 4 + CRASH.encode("utf-16-le"),
    "docker json": "".join(
        json.dumps({"log": f"{line}\n", "stream": "stderr"}) + "\n" for line in CRASH.splitlines()
    ).encode(),
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_saved_log_reads_like_a_clean_one(tmp_path, data):
    assert cause(tmp_path, data) == diagnose_text(CRASH).cause
    assert cause(tmp_path, data).evidence == (f"line 4: [rank1]: {NO_KERNEL}",)


@pytest.mark.parametrize("end", ["\n", "\n\n"])
def test_a_short_coloured_log_is_not_taken_for_utf_16(tmp_path, end):
    text = " ".join(f"\x1b[38;5;241m{word}\x1b[0m" for word in ECC.split()) + end
    assert cause(tmp_path, text.encode()).rule == "ecc-error"


@pytest.mark.parametrize("shift", [1, 2])
def test_a_character_across_two_blocks_leaves_the_log_utf_8(tmp_path, shift):
    text = "." * (source.BLOCK_BYTES - shift) + f"\u2588\n{ECC} in Jos\u00e9's job\n"
    assert cause(tmp_path, text.encode()).evidence[0].endswith("Jos\u00e9's job")


@pytest.mark.parametrize("width", range(32, 90, 3))
def test_a_wrapped_message_is_found(width):
    line = f"[rank0]: {NO_KERNEL}"
    anywhere = "\n".join(line[at : at + width] for at in range(0, len(line), width))
    quoted = textwrap.fill(line, width + 12, initial_indent="> ", subsequent_indent="> ")
    for text in (anywhere, quoted):
        assert diagnose_text(text).cause.rule == "no-kernel-image"


@pytest.mark.parametrize(
    "text",
    [
        f" 40%|##  | 4/10\r 50%|### | 5/10{ECC}",
        ECC.replace("ECC", "\x1b[1;31mECC\x1b[0m"),
        ECC.replace("ECC", "\\u001b[1mECC\\u001b[0m"),
        ECC.replace("ECC", "[1;31mECC[0m"),
        ECC.replace(" ", "&nbsp;"),
        ECC.replace(" ", "\u00a0"),
        repr(traceback(ECC)),
        "x" * 100_000 + f" {ECC} " + "y" * 100_000,
    ],
    ids=range(8),
)
def test_a_message_is_found_through_what_surrounds_it(text):
    (quoted,) = diagnose_text(text).cause.evidence
    assert "uncorrectable ECC error" in quoted
    assert len(quoted) < 400


def test_only_the_outputs_of_a_notebook_count(tmp_path):
    error = {"ename": "KeyError", "evalue": "'text'", "traceback": ["\x1b[31mCell In[3]\x1b[0m"]}
    cells = [
        {"cell_type": "markdown", "source": [f"Yesterday: {OUT_OF_MEMORY}"]},
        {"cell_type": "code", "source": [], "outputs": [{"text": ["loaded\n"]}, error]},
    ]
    found = cause(tmp_path, json.dumps({"cells": cells, "nbformat": 4}, indent=1).encode())
    assert (found.category, found.evidence[0]) == ("user-code", "line 3: KeyError: 'text'")


def test_source_that_a_traceback_lists_is_no_evidence():
    text = f"""
     41     except RuntimeError:
     42         raise RuntimeError("{OUT_OF_MEMORY}")
---> 43 batch["label"]
KeyError: 'label'"""
    assert diagnose_text(text).cause.category == "user-code"


def test_a_folder_stands_for_its_logs(tmp_path):
    for rank, text in enumerate((WATCHDOG, traceback(ECC))):
        (tmp_path / str(rank)).mkdir()
        (tmp_path / str(rank) / "stderr.log").write_text(text)
    (tmp_path / "weights.pt").write_bytes(b"PK\x03\x04")
    assert diagnose_files([tmp_path]).cause.evidence == (f"{tmp_path}/1/stderr.log:3: {ECC}",)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (b"\x89PNG\r\n", "is an image"),
        (random.Random(0).randbytes(4000), "is binary data"),
        (gzip.compress(b"abc" * 99)[:10] + b"\xff" * 40, "is damaged"),
        (b"\x1f\x8b", "cut short"),
    ],
    ids=range(6),
)
def test_what_is_no_log_is_refused(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        cause(tmp_path, data)


def test_expansion_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_EXPANDED_BYTES", 2**20)
    with pytest.raises(InputError, match="expands to more than"):
        cause(tmp_path, gzip.compress(b"a\n" * 2**20))


def test_the_middle_of_a_large_log_keeps_its_line_numbers_and_context():
    text = steps(60_000, "[rank0]: ") + traceback("ValueError: no rows", "[rank1]: ")
    diagnosis = diagnose_text(text + f"[rank0]: {WATCHDOG}\n" * 20_000)
    assert (diagnosis.cause.category, diagnosis.confidence) == ("user-code", "likely")
    assert diagnosis.cause.evidence[0] == "line 60003: [rank1]: ValueError: no rows"


@pytest.mark.parametrize("shift", [-70, -30, -1, 0])
def test_a_message_across_two_blocks_is_found(shift):
    text = "." * (source.BLOCK_BYTES + shift) + f" {ECC} " + "." * source.BLOCK_BYTES
    assert diagnose_text(text).cause.rule == "ecc-error"


def test_a_number_that_decides_is_not_lost_among_its_like():
    others = "NVRM: Xid (PCI:0000:01:00): 43, pid=1\n" * 20_000
    text = others + "NVRM: Xid (PCI:0000:01:00): 79, pid=1\n" + others
    assert diagnose_text(text).cause.rule == "gpu-lost"


@pytest.mark.slow
def test_every_sample_survives_in_the_middle_of_a_large_log(monkeypatch):
    monkeypatch.setattr("envfix.logs.excerpts._ENDS_BYTES", 0)
    filler = "waiting for the next batch of data\n" * 200
    for rule in rules():
        diagnosis = diagnose_text(f"{filler}{rule.sample}\n{filler}")
        found = diagnosis.others[0] if rule.role == "noise" else diagnosis.cause
        assert found.rule == rule.name


@pytest.mark.parametrize(
    ("source", "literal"),
    [
        (r"\bOut of (?:memory|luck)", "out of "),
        (r"colou?r of the sky", "r of the sky"),
        (r"(?P<name>lib\w+\.so\.1) gone", ".so.1"),
        (r"(?:a long optional part)? end", " end"),
        (r"(?!not this one)abc[de]{2}f", "abc"),
        (r"one|two", ""),
    ],
)
def test_a_literal_is_in_every_match(source, literal):
    assert Pattern(source).literal == literal
