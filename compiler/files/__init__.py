"""Files that hold weights and code: memory maps, and a checksummed container."""
