"""The program. It stands outside `cli`, which may fail to import for want of a library."""

import sys

from swtpm_timing._support import requirements


def main() -> None:
    try:
        from swtpm_timing import cli

        cli.main()
    except ImportError as error:
        sys.exit(f"swtpm-timing: {requirements.explain(error)}")


if __name__ == "__main__":
    main()
