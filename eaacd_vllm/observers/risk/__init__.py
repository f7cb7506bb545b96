"""The chance that an answer is wrong: the fitted file, and the observer that serves it."""
