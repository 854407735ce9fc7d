"""One module for each group of commands. `farm.cli` imports only the one that is called."""
