"""Reads users' files, as they really save them, into rows."""
