"""`envfix verify`."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from envfix.cli import options, output, smoke_screen
from envfix.commands import verify as workflow
from envfix.commands.verify import SbatchResult, VerifyResult


def verify(
    env: options.ExistingEnv = None,
    require_gpu: options.RequireGpu = False,
    cpu: options.Cpu = False,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=1, help="The time limit of each check.")
    ] = None,
    as_json: options.Json = False,
    alone: Annotated[
        bool, typer.Option("--alone", help="Under torchrun or srun, test only this machine.")
    ] = False,
    join: Annotated[
        bool, typer.Option("--join", help="Join any job that sets RANK, WORLD_SIZE, MASTER_ADDR.")
    ] = False,
    port: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=65535, help="Where rank 0 waits for the other tasks."),
    ] = None,
    sbatch: Annotated[
        bool,
        typer.Option("--sbatch", help="Print a Slurm script that runs the test on many nodes."),
    ] = False,
    nodes: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Nodes for `--sbatch`. [default: 2]")
    ] = None,
    gpus_per_node: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="GPUs for `--sbatch`. [default: 1]")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the script of `--sbatch` here.")
    ] = None,
) -> int:
    """Run the smoke test in an environment, on the GPUs that this machine really has.

    Started by torchrun or srun, it tests every node of the job, and then the nodes together.
    """
    chosen = workflow.VerifyOptions(env, cpu, require_gpu, timeout, alone, join, port)
    if sbatch:
        _show_script(workflow.sbatch(chosen, nodes, gpus_per_node, out), as_json)
        return 0
    if nodes or gpus_per_node or out:
        raise typer.BadParameter("`--nodes`, `--gpus-per-node` and `--out` need `--sbatch`")
    rank = chosen.rank()
    silent = bool(rank)

    def show(result: VerifyResult) -> None:
        nonlocal silent
        if as_json:
            output.emit(result.to_json())
        else:
            smoke_screen.show(result, env)
        sys.stdout.flush()
        silent = rank is not None

    try:
        result = workflow.verify(chosen, output.progress, on_job_report=show)
    finally:
        # A job's tasks share one stdout, which must hold one report and no "interrupted" after it.
        if silent:
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if rank is None:
        show(result)
    return result.exit_code


def _show_script(result: SbatchResult, as_json: bool) -> None:
    if result.path:
        submit = shlex.join(["sbatch", os.path.abspath(result.path)])
        output.progress(f"Wrote {result.path}. Submit it with: {submit}")
    if as_json:
        output.emit(result.to_json())
    elif not result.path:
        # Its bytes are the script: a path must not be re-encoded, or taken for a secret.
        sys.stdout.buffer.write(os.fsencode(result.script))
