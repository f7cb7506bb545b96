"""`eaacd tune --risk`: fits the risk, and certifies a threshold."""
