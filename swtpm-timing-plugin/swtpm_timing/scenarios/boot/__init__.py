"""A guest's boot as a workload.

`readiness` waits for its end, `witness` asks the guest what happened when, `clock` lines that up
with the trace, and `phases` and `units` share the TPM's commands out.
"""
