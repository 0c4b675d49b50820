"""The entry point. It is outside `cli`, whose import fails if a library is missing."""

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
