"""From a failing job to its cause: the node, the smallest model, the pass and the commit.

Every experiment is an ordinary supervised job, so any engine can be examined, and a crash or a
hang is one more result.
"""
