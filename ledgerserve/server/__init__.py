"""The front end: HTTP dialects, tokenizing, and one output path."""
