"""Where the files that ship with the package are."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]

# Holds a copy of each of the source tree's data folders, such as `profiles`; see meson.build.
DATA = PACKAGE / "data"

PRELOAD_LIBRARY = PACKAGE / "lib" / "libswtpm-timing.so"
PRICE_LIBRARY = PACKAGE / "lib" / "libswtpm-timing-price.so"
