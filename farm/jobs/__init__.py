"""One job, run under watch on this machine, with no Ray and no database.

`supervise(job)` runs one. For many, keep a `Supervisor`: it loads the libraries once.
"""

from farm.jobs.job import Job
from farm.jobs.supervisor import Supervisor, SupervisorLost, supervise

__all__ = ["Job", "Supervisor", "SupervisorLost", "supervise"]
