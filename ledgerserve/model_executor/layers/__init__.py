"""The kinds of layer, written in the operations of `backends.ops`."""
