"""Every module here is found and run, in the order of their names."""
