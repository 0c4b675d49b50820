from swtpm_timing.cli import main

main()
