"""Reports on a study's results.

`tally` and `timeline` read the traces, once. `ranking`, `findings` and `series` draw conclusions,
`report` gathers them, and `text` and `page` show them.
"""
