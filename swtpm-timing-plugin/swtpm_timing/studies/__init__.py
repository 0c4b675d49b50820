"""Studies: workloads x profiles x repeats, beside stock swtpm. docs/studies.md is the manual.

`definition` reads a study file into cells, `execution` (or `hosts`) runs them into a `store`, and
`reports`, `budgets` and `comparison` read the `results` from there.
"""
