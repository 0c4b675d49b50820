from swtpm_timing.cli.groups import PackageGroup

command = PackageGroup("study", package=__name__, help="Measure what software costs on many chips.")
