"""Configs, runs and their reports."""
