"""Commands to give as CXX."""

SCRIPTS = {
    "fails": "echo 'error: no room' >&2; exit 1",
    "fails later": '[ -e "$0.used" ] && exit 1; touch "$0.used"; exec g++ "$@"',
    "keeps count": 'tee "$(mktemp "$0.XXXXXX")" | g++ "$@"',  # each source, in a file beside it
}


def compiler_that(does, folder):
    file = folder / "compiler"
    if does != "is missing":
        file.write_text(f"#!/bin/sh\n{SCRIPTS[does]}\n")
        file.chmod(0o755)
    return str(file)
