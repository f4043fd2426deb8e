"""Writes results as tables, lines, JSON and pictures. It is the only user of rich and matplotlib.

Each command's output has a module of the command's name. The other modules hold what those share.
"""
