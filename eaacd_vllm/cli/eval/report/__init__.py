"""Paired statistics and the verdict, and their tables and plots."""
