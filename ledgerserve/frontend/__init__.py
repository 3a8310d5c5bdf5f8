"""The work for each request that needs no HTTP: templates, tokenizing, validation, grammars and the output."""
