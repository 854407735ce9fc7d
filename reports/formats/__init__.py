"""Writing findings out. Names and messages come from models, and stay text in every format."""
