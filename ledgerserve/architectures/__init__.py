"""What a checkpoint's config.json says. Each family is one file in `dense`, `moe` or `hybrid`, and found there."""
