"""The workers' side of the phase flip: where cells lie in each layout, and how their bytes get there."""
