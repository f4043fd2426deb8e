"""Reads any pickle into inert objects, for the formats that are made of pickles. It runs nothing."""
