"""A guest's boot as a workload.

`readiness` waits for its end, `boot_log` asks the guest what happened when, `clock` lines that up
with the trace, and `phases` and `units` attribute the TPM's commands.
"""
