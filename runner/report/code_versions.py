"""Gives runs whose code differs a setting `code`, so that the report treats them as different methods."""

import hashlib
from collections.abc import Mapping, Sequence

from runner.storage.code import Code, named

CODE, UNKNOWN = "code", "unknown"


def code_labels(codes: Sequence[Code | None], trained: Sequence[bool]) -> list[str | None]:
    """For each run, the files that other runs have in another version, with a digest of its own version.

    All are None where nothing differs. A run that has not `trained` has no record, and says nothing.
    """
    known = [code.digests if code and not code.known_from else None for code in codes]
    versions: dict[str, set[str]] = {}
    for sources in filter(None, known):
        for name, digest in sources.items():
            versions.setdefault(name, set()).add(digest)
    contested = {name for name, digests in versions.items() if len(digests) > 1}
    some_unknown = any(sources is None and counts for sources, counts in zip(known, trained, strict=True))
    if not (contested or (some_unknown and versions)):
        return [None] * len(codes)
    return [UNKNOWN if sources is None else _label(sources, contested) for sources in known]


def _label(sources: Mapping[str, str], contested: set[str]) -> str:
    own = {name: digest for name, digest in sorted(sources.items()) if name in contested}
    if not own:
        return "recorded"
    digest = hashlib.sha256(repr(own).encode()).hexdigest() if len(own) > 1 else next(iter(own.values()))
    return f"{named([name.rpartition('/')[2] for name in own])} {digest[:6]}"


def other_versions(codes: Sequence[Code | None]) -> dict[str, list[str]]:
    """The versions of each package that the runs do not all share."""
    found: dict[str, set[str]] = {}
    for code in filter(None, codes):
        for package, version in code.versions.items():
            found.setdefault(package, set()).add(version)
    return {package: sorted(versions) for package, versions in found.items() if len(versions) > 1}
