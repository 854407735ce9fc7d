"""One job, run under watch on this machine, with no Ray and no database.

A `Supervisor` runs them one after another, and loads the libraries once.
"""

from farm.jobs.job import Job
from farm.jobs.supervisor import Supervisor, SupervisorLost

__all__ = ["Job", "Supervisor", "SupervisorLost"]
