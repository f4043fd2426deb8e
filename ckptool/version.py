"""The versions of ckptool and of its states, in a module that any layer can import."""

VERSION = "0.3.0"

STATE_VERSION = 4
"""The version of what a state holds, and of the rule for the edges of the blocks that it counts."""
