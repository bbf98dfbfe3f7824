"""Screens that only a GPU would bring about, shown from a result that is made by hand."""

from pathlib import Path

import pytest

from envfix.cli import smoke_screen
from envfix.commands.verify import VerifyResult
from envfix.smoke.runner import Check, SmokeReport


@pytest.mark.parametrize(
    ("place", "advice"),
    [
        ({}, "envfix fix --set NCCL_P2P_DISABLE=1"),
        ({"env": Path("my env")}, "envfix fix --env 'my env' --set NCCL_P2P_DISABLE=1"),
        ({"in_image": True}, "start the container with `-e NCCL_P2P_DISABLE=1`"),
    ],
)
def test_the_advice_to_keep_a_setting_is_for_the_environment_that_was_tested(
    capsys, monkeypatch, place, advice
):
    monkeypatch.delenv("ENVFIX_COMMAND", raising=False)
    checks = (Check("allreduce", "cuda:0", "fail", "no answer"),)
    report = SmokeReport("failed", checks, workaround={"NCCL_P2P_DISABLE": "1"})
    smoke_screen.show(VerifyResult(report), **place)
    assert capsys.readouterr().out.endswith(f"keep it   {advice}\n")
