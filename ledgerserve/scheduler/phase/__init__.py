"""The scheduler's side of the phase flip: what each layout costs, when the other pays, and the flip itself."""
