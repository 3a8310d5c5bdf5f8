"""Copies of pages and states between the pools and host memory, the disk or another server."""
