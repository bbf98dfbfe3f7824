"""`envfix cache`."""

from pathlib import Path
from typing import Annotated

import typer

from envfix.cli import options, output
from envfix.commands import cache as command


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete the built wheels, the compilers and the logs.")
    ] = False,
    as_json: options.Json = False,
) -> int:
    """Show or clear the cache of built wheels and fetched compilers."""
    result = command.cache(command.CacheOptions(clear))
    total = sum(result.sizes.values())
    if as_json:
        output.emit(result.to_json())
    elif clear:
        output.row("Cleared", f"{output.size(total)} in {result.folder}")
    else:
        output.row("Cache", f"{result.folder} ({output.size(total)})")
        output.row("Compilers", output.size(result.sizes["toolchains"]))
        output.row(
            "Wheels",
            *(
                f"{Path(wheel['file']).name} ({output.size(wheel['bytes'])}), for torch "
                + " and ".join(filter(None, [wheel["torch"], " ".join(wheel["targets"])]))
                for wheel in result.wheels
            ),
        )
        if total:
            output.row("Clear it", output.envfix_command("cache", "--clear"))
    return result.exit_code
