from swtpm_timing.cli.groups import PackageGroup

command = PackageGroup(
    "reproduce", package=__name__, help="Set a paper's table beside our own figures."
)
