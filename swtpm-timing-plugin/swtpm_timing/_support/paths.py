"""Where the files that ship with the package are."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]

# Holds a copy of each of the source tree's data folders, such as `profiles`; see meson.build.
DATA = PACKAGE / "data"
EK_CA = DATA / "ek-ca.pem"

MEASURE_MLDSA = PACKAGE / "lib" / "measure-mldsa"
PRELOAD_LIBRARY = PACKAGE / "lib" / "libswtpm-timing.so"
PRICE_LIBRARY = PACKAGE / "lib" / "libswtpm-timing-price.so"
SAVE_WATCHER = PACKAGE / "lib" / "save-watcher"
SHIM = PACKAGE / "lib" / "shim"
SUPERVISOR = PACKAGE / "lib" / "supervisor"
TCTI_LIBRARY = PACKAGE / "lib" / "libswtpm-timing-tcti.so"
WRAPPER = PACKAGE / "lib" / "wrapper"

# By variant, from the largest to the smallest; see mldsa/storage.h.
MLDSA_LIBRARIES = {
    variant: PACKAGE / "lib" / f"libmldsa-{variant}.so"
    for variant in ("plain", "on-demand", "smallest")
}

# Where a profile's name is looked up, in order. The first exists only inside a lab, while one of
# its VMs runs under a profile that was given as a file.
PROFILE_FOLDERS = (
    Path("/run/swtpm-timing/profiles"),
    Path("/etc/swtpm-timing/profiles"),
    DATA / "profiles",
)
