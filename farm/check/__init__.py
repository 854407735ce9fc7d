"""`farm check`: the working tree beside a base commit."""
