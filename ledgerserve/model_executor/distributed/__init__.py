"""Several ranks that hold one model and obey one scheduler."""
