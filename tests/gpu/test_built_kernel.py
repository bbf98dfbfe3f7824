"""An op that envfix compiles for this card and this torch gives the right numbers on it."""

import os
import zipfile
from dataclasses import replace
from pathlib import Path

from cuda_op import write_op
from uv import find_uv_bin

from envfix.extensions.inspection import inspect_source
from envfix.extensions.parts.builder import Builder
from envfix.extensions.parts.running import BuildContext
from envfix.extensions.recipe import build_tools, recipe_for, toolchain_for
from envfix.model.host import Gpu, Host
from envfix.model.torch_build import TorchBuild
from envfix.model.versions import MajorMinor

PACKED = Path(__file__).parents[2] / "gpu-wheels"


def test_a_built_kernel_runs(rig, tmp_path):
    """Without a network this takes the machine's own nvcc and g++. The rehearsal only imports."""
    host, flags = Host(gpus=(Gpu("H100", MajorMinor(9, 0)),)), ("--gpu", "H100", "--driver", "595")
    if rig.on_gpu:
        host, flags = Host.from_json(rig.envfix("build-host", "detect", "--json").ok().json), ()
    found = rig.envfix("build-torch", "check", "--env", rig.python, *flags, "--json").json["torch"]
    torch, traits = TorchBuild.from_json(found), inspect_source(write_op(tmp_path / "op"))
    version = rig.run("build-version", rig.python, "-c", "import torch; print(torch.__version__)")
    toolchain = replace(toolchain_for(torch, {}, [host]), torch=version.ok().out.strip())
    tools = build_tools("countop", traits, str(torch.version))
    recipe = recipe_for("countop", traits, toolchain, [host], tools, {})

    offline = {"UV_FIND_LINKS": str(PACKED), "UV_OFFLINE": "1"}
    environ = {**os.environ, **(offline if rig.on_gpu and PACKED.is_dir() else {})}
    with (rig.folder / "build.log").open("w") as log:
        context = BuildContext(
            Path(rig.python), tmp_path, environ, find_uv_bin(), lambda line: print(line, file=log)
        )
        try:
            row = {"name": "countop", "path": "op", "build": recipe.to_json()}
            wheel = Builder(context, tmp_path).wheel(row)
        finally:
            log.writelines(path.read_text() for path in tmp_path.glob("logs/*.log"))
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")

    call = "count(5).tolist()" if rig.on_gpu else "compiler()"
    program = f"import countop; print(countop.{call})"
    ran = rig.run("built-kernel", rig.python, "-c", program, PYTHONPATH=str(tmp_path / "site"))
    assert ran.ok().out.startswith("[0, 1, 2, 3, 4]" if rig.on_gpu else f"{torch.cuda.major}.")
