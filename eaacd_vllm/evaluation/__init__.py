"""`eaacd eval`, `tune` and `endorse`: clients of a running server.

data/ -> run/ -> report/; `tuning` and `calibration` drive all three.
"""
