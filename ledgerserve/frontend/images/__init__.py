"""From the images that a request names to their pixels, and to their tokens in its prompt."""
