"""Models, written in the operations of `backends.ops`. A worker gets one from `source.open_model`."""
