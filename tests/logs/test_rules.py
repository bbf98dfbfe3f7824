"""Every rule against its own sample and near miss, and what must hold of all rules."""

import re
import string
import textwrap
from typing import get_args

import pytest
from packaging.requirements import Requirement

from envfix.logs import diagnose_text
from envfix.logs.matching import all_patterns
from envfix.logs.rules import Confidence, Role, lookups, marks, rules
from envfix.model.finding import Category

BY_ID = {rule.id: rule for rule in rules()}
each_rule = pytest.mark.parametrize("rule", rules(), ids=BY_ID)


def named(text):
    diagnosis = diagnose_text(text)
    return [finding.rule for finding in (diagnosis.cause, *diagnosis.others)]


def assert_found(rule, text):
    if rule.role == "noise":
        assert named(text)[1:] == [rule.id]
    else:
        assert named(text)[0] == rule.name


@each_rule
def test_the_sample_is_diagnosed_and_the_near_miss_is_not(rule):
    assert_found(rule, rule.sample)
    assert rule.id not in named(rule.near_miss)
    if rule.keeps_name:
        start = rule.fix.partition("{")[0]
        fixes = (diagnose_text(text).cause.fix for text in (rule.sample, rule.near_miss))
        assert [fix.startswith(start) for fix in fixes] == [True, False]


@each_rule
def test_the_sample_survives_a_forum(rule):
    curly = re.sub(r"'([^']*)'", "\u2018\\1\u2019", rule.sample)
    escaped = re.sub(r"([_\[\]<>`*#])", r"\\\1", curly)
    assert_found(rule, textwrap.indent(escaped, "> "))


@each_rule
def test_the_sample_survives_prefixes_and_colours(rule):
    prefix = "2025-03-01T10:00:00.123456789Z \x1b[36m(Worker pid=41)\x1b[0m [rank3]: "
    assert_found(rule, textwrap.indent(rule.sample, prefix).replace("\n", "\r\n"))


@each_rule
def test_the_rule_is_well_formed(rule):
    assert rule.category in get_args(Category)
    assert all(other.category in get_args(Category) for other in rule.maybe)
    assert rule.role in get_args(Role)
    assert rule.sample
    assert rule.near_miss
    assert rule.confidence in get_args(Confidence)
    assert rule.fix or rule.advisory or rule.role == "noise"
    assert bool(rule.match) != bool(rule.refines)
    assert rule.when or not rule.refines
    assert set(rule.explains) <= {*BY_ID, *get_args(Category), *get_args(Role)}
    assert all(Requirement(text) for text in rule.requirements)
    root = rule
    while root.refines:
        root = BY_ID[root.refines]
    text = rule.summary + rule.fix + rule.command
    fields = {name for _, name, _, _ in string.Formatter().parse(text) if name}
    fields -= {"package", "packages", "framework", "system_packages", *lookups()}
    shared = [p.source for name in re.findall(r"'@(\w+)", str(rule.when)) for p in marks()[name]]
    fields -= set(re.findall(r"\(\?P<(\w+)>", str([rule.when, shared])))
    assert all(fields <= set(pattern.regex.groupindex) for pattern in root.match)


def test_every_category_has_a_rule():
    assert {rule.category for rule in rules()} == set(get_args(Category))


def test_no_fault_outside_the_packages_changes_them():
    outside = {"user-code", "gpu-oom", "host-oom", "shared-memory", "hardware", "gpu-assignment"}
    outside |= {"display-watchdog", "nccl-transport", "driver-broken", "unknown", "none"}
    assert not [rule.id for rule in rules() if rule.category in outside and rule.changes_packages]


def test_every_pattern_has_a_literal_and_no_open_ended_gap():
    for pattern in all_patterns():
        assert not re.search(r"(?<!\\)\.[*+]", re.sub(r"\[[^\]]*\]", "", pattern.source))
        assert len(pattern.literal) >= 3, pattern.source


def test_the_quick_search_finds_whatever_a_rules_pattern_finds():
    found = [
        (p, rule.sample) for rule in rules() for p in rule.match if p.regex.search(rule.sample)
    ]
    assert found
    assert not [p.source for p, sample in found if not p.lowered.search(sample.lower())]


def test_the_versions_that_pip_lists_do_not_make_a_log_one_of_rocm():
    listed = "(from versions: 2.0.0+cu118, 2.0.0+rocm5.3, 2.0.1+rocm5.4.2)"
    log = f"ERROR: Could not find a version that satisfies the requirement torch==1.8.1 {listed}"
    assert "ROCm" not in diagnose_text(log).cause.fix
    assert "ROCm" in diagnose_text(f"torch 2.0.1+rocm5.4.2\n{log}").cause.fix
