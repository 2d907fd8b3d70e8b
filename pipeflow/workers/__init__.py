"""Keeping a server or a flow running as a program: its signals, workers and reloads."""
