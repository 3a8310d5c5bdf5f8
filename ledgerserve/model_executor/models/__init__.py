"""One file for each family of models, written in the operations of `backends.base`."""
