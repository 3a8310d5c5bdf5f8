"""The layouts of quantized matrices in safetensors files, one file for each `quant_method`."""
