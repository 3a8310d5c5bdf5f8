"""Runs the steps that the scheduler plans. The only package that imports torch."""
