"""The entry point. It is outside `cli`, whose import is slow, and fails if a library is missing."""

import os
import sys
import time

from swtpm_timing._support import file_cache


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        from swtpm_timing.plugin import relaunch

        relaunch.exec_if_cached(sys.argv[2:])
    try:
        if sys.argv[1:] in (["--help"], ["-h"]):
            print(_help())
            return
        from swtpm_timing import cli

        cli.main()
    except ImportError as error:
        from swtpm_timing._support import requirements

        sys.exit(f"swtpm-timing: {requirements.explain(error)}")


def _help() -> str:
    width = os.environ.get("COLUMNS") or (os.isatty(1) and os.get_terminal_size(1).columns)
    key, began_ns = repr([__file__, "help", width]), time.time_ns()
    if cached := file_cache.get(file_cache.users_folder(), key):
        return cached.decode()
    from swtpm_timing import cli
    from swtpm_timing._support import paths

    context = cli.program.make_context("swtpm-timing", [], resilient_parsing=True)
    text, inputs = context.get_help(), [paths.PRICE_LIBRARY, paths.PACKAGE / "cli/commands"]
    file_cache.put(file_cache.users_folder(), key, text.encode(), inputs, began_ns)
    return text


if __name__ == "__main__":
    main()
