"""What the compiler knows of each processor, as data. Every stage may read it."""
