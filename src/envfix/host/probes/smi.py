"""Ask nvidia-smi."""

import re
import time
from dataclasses import replace

from envfix.host.faults import read_errors
from envfix.host.reading import Card, Reading
from envfix.host.reports.cleaning import clean_lines
from envfix.host.reports.listing import read_listings
from envfix.host.reports.smi_csv import read_rows
from envfix.host.reports.smi_table import read_tables
from envfix.model.host import DriverFault
from envfix.system.process import Finished, run

_SOURCE = "nvidia-smi"
_FIELDS = ("index", "uuid", "name", "memory.total", "driver_version")
_NEWER_FIELDS = ("compute_cap", "display_active", "mig.mode.current")


def probe_smi(program: str, seconds: float) -> Reading:
    deadline = time.monotonic() + seconds
    try:
        reading = _query(program, deadline) or _table(program, deadline)
        if reading.cards and any(card.gpu.mig for card in reading.cards):
            reading = replace(reading, cards=_with_slices(reading.cards, program, deadline))
    except TimeoutError:
        return Reading(_SOURCE, fault=DriverFault("hung", "nvidia-smi did not answer"))
    except OSError as error:
        detail = f"`{program}` cannot be run: {error.strerror}"
        return Reading(_SOURCE, fault=DriverFault("failed", detail))
    return replace(reading, source=_SOURCE)


def _run(program: str, deadline: float, *arguments: str) -> tuple[Finished, list[str]]:
    finished = run([program, *arguments], timeout=max(deadline - time.monotonic(), 0.5))
    if finished.returncode is None:
        raise TimeoutError
    return finished, clean_lines(f"{finished.stdout}\n{finished.stderr}")


def _query(program: str, deadline: float) -> Reading | None:
    """One unknown field fails the whole query, so drop those that an old version rejects."""
    fields = [*_FIELDS, *_NEWER_FIELDS]
    while True:
        query = f"--query-gpu={','.join(fields)}"
        _, lines = _run(program, deadline, query, "--format=csv,noheader,nounits")
        rejected = re.search(r'"?([\w.]+)"? is not a valid field', "\n".join(lines))
        if not rejected or rejected[1] not in fields[len(_FIELDS) :]:
            return _with_errors(read_rows(fields, lines), lines)
        fields.remove(rejected[1])


def _table(program: str, deadline: float) -> Reading:
    finished, lines = _run(program, deadline)
    reading = _with_errors(
        next((table for table in read_tables(lines) if table.cards), None), lines
    )
    said = next((line[:200] for line in lines if line), "no output")
    detail = f"nvidia-smi listed no GPU and ended with status {finished.returncode} (`{said}`)"
    return reading or Reading(_SOURCE, fault=DriverFault("failed", detail))


def _with_errors(reading: Reading | None, lines: list[str]) -> Reading | None:
    error = next(read_errors(lines), None)
    return replace(reading, fault=error.fault) if reading and error else reading or error


def _with_slices(cards: tuple[Card, ...], program: str, deadline: float) -> tuple[Card, ...]:
    _, lines = _run(program, deadline, "-L")
    listed = {
        card.gpu.index: card.slices or ()
        for listing in read_listings(lines)
        for card in listing.cards or ()
    }
    return tuple(
        Card(
            card.gpu,
            tuple(replace(part, capability=card.gpu.capability) for part in listed[card.gpu.index]),
        )
        if card.gpu.mig and card.gpu.index in listed
        else card
        for card in cards
    )
