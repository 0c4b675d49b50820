from swtpm_timing import cli
from tools.shipped_profiles.commands import program

cli.main(program, "./run profiles")
