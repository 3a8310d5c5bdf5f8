"""What a checkpoint's config.json says, for each family that runs natively. It imports no torch."""
