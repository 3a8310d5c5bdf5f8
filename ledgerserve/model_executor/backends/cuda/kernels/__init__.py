"""Triton kernels, each beside the function that launches it. Tensors are contiguous unless a stride is passed.

- Tile shapes follow from the model and never from the batch, so a row gets the same bits in any batch.
- Counts that change from step to step are not specialized on, or a new count could start a compilation mid-stream.
- A row or page index is widened to 64 bits before it is multiplied.
- A loop over a loaded bound is a `while`: Triton 3.6's interpreter cannot take `range` of one.
"""
