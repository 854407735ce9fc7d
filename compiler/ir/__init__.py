"""The typed graph: dimensions, types, primitives, and the builder that makes graphs of them."""
