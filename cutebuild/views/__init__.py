"""Plans and refusals as people read them: in a notebook, in a terminal, and as C++. Pure Python."""
