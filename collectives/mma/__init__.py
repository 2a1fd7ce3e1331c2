"""From shared memory through the tensor cores to an accumulator."""
