"""Makes git repositories whose commits hold a planted fault."""

import subprocess

SUITE = "set: {command: [python, check.py], resources.cpus: 0.5}\n"
PASSES = "print('fine')\n"
FAILS = "import os\nraise IndexError(f'slot {os.getpid()} of {os.path.abspath(__file__)} is out of range')\n"
FAILS_HALF_OF_THE_TIME = "import random\nif random.random() < 0.5:\n    raise IndexError('a race')\n"
BROKEN = "import a_module_that_was_not_committed\n"


def git(folder, *arguments, **options):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True, **options)
    return done.stdout.strip()


def make_repository(folder, commits):
    """Make a commit of each mapping of paths to texts, on top of the one before, and return their hashes."""
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init", "--quiet", "--initial-branch=main")
    lines = []
    for number, files in enumerate(commits):
        lines += [
            "commit refs/heads/main",
            f"committer test <test@example.com> {1_700_000_000 + number} +0000",
        ]
        lines.append(f"data <<END\nChange {number}\nEND")
        for path, text in {**files, "number.txt": f"{number}\n"}.items():
            lines.append(f"M 644 inline {path}\ndata <<END\n{text}END")
    git(folder, "fast-import", "--quiet", input="\n".join(lines) + "\n")
    git(folder, "reset", "--quiet", "--hard")
    return git(folder, "rev-list", "--reverse", "HEAD").split()


def plant_fault(folder, count, first_bad, broken=(), fault=FAILS):
    """Make a project with the suite `s`, whose one cell fails from the commit `first_bad` on."""
    codes = (BROKEN if n in broken else fault if n >= first_bad else PASSES for n in range(count))
    return make_repository(folder, [{"suites/s.yaml": SUITE, "check.py": code} for code in codes])
