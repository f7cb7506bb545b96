"""`eaacd tune`: picks a method's options, or fits a risk or a checker."""
