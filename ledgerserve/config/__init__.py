"""The settings, the rules between them, and the topology that they describe."""
