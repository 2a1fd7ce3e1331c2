"""From an accumulator to D, the same on every chip."""
