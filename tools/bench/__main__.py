import importlib
import pkgutil
import sys
from dataclasses import asdict

import click

from swtpm_timing.cli.output import json_option, print_json, print_table, progress
from tools import bench
from tools.bench.result import Result

_MODULES = {
    module.name: importlib.import_module(f"tools.bench.{module.name}")
    for module in pkgutil.iter_modules(bench.__path__)
    if module.name != "__main__"
}
_BENCHMARKS = {name: module.run for name, module in _MODULES.items() if hasattr(module, "run")}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(_BENCHMARKS)))
@json_option
def main(names: tuple[str, ...], as_json: bool) -> None:
    """Run the benchmarks named, or all. The machine should be doing nothing else."""
    results: list[Result] = []
    for name in names or _BENCHMARKS:
        progress(f"{name}: {(_MODULES[name].__doc__ or '').splitlines()[0]}")
        results += _BENCHMARKS[name]()
    if as_json:
        print_json([asdict(result) for result in results])
    else:
        print_table(
            ["", "stock", "timed", "unit", "target", "met"],
            [
                [r.name, r.stock, r.timed, r.unit, r.target, "yes" if r.met else "NO"]
                for r in results
            ],
            decimals=3,
        )
    sys.exit(not all(result.met for result in results))


main(prog_name="./run bench")
