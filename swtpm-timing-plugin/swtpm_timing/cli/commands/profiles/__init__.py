from swtpm_timing.cli.groups import PackageGroup

command = PackageGroup(
    "profiles", package=__name__, help="List, show, check, compare and import chips."
)
