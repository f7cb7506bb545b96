"""`eaacd audit`: how many of a bot's logged replies make a claim that their passages lack."""
