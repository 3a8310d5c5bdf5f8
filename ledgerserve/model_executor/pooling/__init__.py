"""From hidden states to one vector for each sequence, for the models that generate nothing."""
