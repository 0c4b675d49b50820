"""The entry point. It is outside `cli`, so that it can explain a missing library."""

import sys


def main() -> None:
    try:
        from swtpm_timing import cli

        cli.main()
    except ImportError as error:
        from swtpm_timing._support import system

        sys.exit(f"swtpm-timing: {system.explain(error)}")


if __name__ == "__main__":
    main()
