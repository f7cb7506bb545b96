"""`eaacd tune --checker`: fits a head to an entailment model, on labelled sentences."""
