"""`eaacd eval`, `tune` and `endorse`: clients of a running server.

tables, custom, tasks, cues    data files -> items, checked for cues that leak the answer
methods, scoring, endorsement  what to ask the server
journal, decoder, harness      asking it, resumably, through lm-evaluation-harness
grading, stats, results        one scorer for every method; paired statistics; the verdict
tuning, calibration            choosing options; fitting the risk model
"""
