"""`eaacd eval`, `tune` and `endorse`: clients of a running server.

arguments, tasks                   the command line, and the table of tasks
tables, public, custom -> item     data files become items
cues, dataset                      which are checked for cues that leak the answer, and sampled
methods, endorsement               what to ask the server
scoring, stops                     fitting prompts, scoring choices, and ending answers
runner, harness, decoder, journal  asking it, resumably, through lm-evaluation-harness
grading, stats, results            one scorer for every method; paired statistics; the verdict
display, plots                     the report
tuning, calibration                choosing options; fitting the risk model
"""
