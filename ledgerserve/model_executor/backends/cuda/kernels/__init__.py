"""Triton kernels, each beside the function that launches it. Tensors are contiguous unless a stride is passed.

- Without fast paths, tile shapes follow from the model and never from the batch, so a row gets the same bits in any.
- Counts that change from step to step are not specialized on, or a new count could start a compilation mid-stream.
- A row or page index is widened to 64 bits before it is multiplied.
- Only a `for` loop fetches its loads ahead. The others over a loaded bound are a `while`.
"""
