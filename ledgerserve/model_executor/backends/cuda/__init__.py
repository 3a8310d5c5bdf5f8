"""The cuda back end: cuBLAS, FlashInfer, our Triton kernels and CUDA graphs. Its modules need the `cuda` extra."""
