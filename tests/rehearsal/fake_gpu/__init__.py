"""A GPU that keeps account of shapes, streams, memory and launches, and computes nothing.

Each module replaces what needs the device in one library. Importing `machine` installs them all,
for good, so it is for a process of its own.
"""
