"""Asking the server, resumably, and marking its replies with one scorer for every method."""
