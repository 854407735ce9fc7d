"""The command line, the scheduling of jobs, their verdicts and the SQL store."""
