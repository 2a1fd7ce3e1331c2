"""Plain data that every other layer shares. Imports neither torch nor the DSL."""
