"""Small passes with random weights, for comparing a back end with `reference`: at start, and in the doctor."""
