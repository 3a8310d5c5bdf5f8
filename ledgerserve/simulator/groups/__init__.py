"""The fake model's side of each kind of cache beside the full pages."""
