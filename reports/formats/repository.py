"""Links to commits."""

import re
from dataclasses import dataclass

from reports.formats.document import printable
from reports.formats.wording import short_commit

_HASH = re.compile(r"[0-9a-f]{7,64}", re.IGNORECASE)
_WEB = re.compile(r"(?P<scheme>https?)://(?:[^/]*@)?(?P<host>[^/@]+)/(?P<path>\S+)", re.IGNORECASE)
_SSH = re.compile(r"(?:ssh|git)://(?:[^/]*@)?(?P<host>[^/@:]+)(?::\d+)?/(?P<path>\S+)")
_SCP = re.compile(r"(?:[^/@:]+@)?(?P<host>[\w.-]+):(?!//)(?P<path>\S+)")


@dataclass(frozen=True)
class Repository:
    """Where commits can be read on the web."""

    url: str | None = None
    """The repository's home, or the address of a commit with `{commit}` in it. None: nowhere."""

    @classmethod
    def at(cls, address: str) -> "Repository":
        """From a web address or a git remote. A user's name and password are left out."""
        found = next(filter(None, (f.fullmatch(address.strip()) for f in (_WEB, _SSH, _SCP))), None)
        if found is None:
            return cls()
        scheme = found.groupdict().get("scheme", "https")
        return cls(f"{scheme}://{found['host']}/{found['path'].strip('/').removesuffix('.git')}")

    def commit(self, commit: str | None) -> dict[str, str | None] | None:
        """A commit may also be a release's name, which gets no link."""
        if not commit:
            return None
        url = None
        if self.url and _HASH.fullmatch(commit):
            pattern = self.url if "{commit}" in self.url else f"{self.url}/commit/{{commit}}"
            url = pattern.replace("{commit}", commit)
        return {"text": printable(short_commit(commit)), "url": url}

    def comparison(self, before: str, after: str) -> str | None:
        if self.url and "{commit}" not in self.url and all(map(_HASH.fullmatch, (before, after))):
            return f"{self.url}/compare/{before}...{after}"
        return None
