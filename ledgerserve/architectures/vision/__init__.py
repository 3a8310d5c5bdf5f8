"""Vision towers: one file for each kind, from config.json and the image processor's settings to a `VisionSpec`."""
