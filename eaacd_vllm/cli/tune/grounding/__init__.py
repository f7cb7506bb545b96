"""`eaacd tune --grounding`: has the server read marked answers, and fits a probe to its states."""
