"""`eaacd eval`: which decoding method helps a served model. The order is data/, run/, report/."""
