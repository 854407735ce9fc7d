"""Jobs on Ray. Only this package imports Ray, so its environment is always set first."""

from farm.cluster import environment

environment.prepare()
