from swtpm_timing.cli.groups import PackageGroup

command = PackageGroup("trace", package=__name__, help="Read what a timed TPM recorded.")
