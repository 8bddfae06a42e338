"""Build learn2learn 0.2.0 into the environment of the Python that runs this script.

That release ships C files which do not compile on Python 3.11 or later, and its dependencies pin
NumPy below 2. So we regenerate the C with Cython and leave the dependencies to our `learn2learn`
extra. It needs a C compiler.
"""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.util import find_spec
from pathlib import Path

RELEASE = "learn2learn-0.2.0"
SHA256 = "69f1d7cb0d0a6be7a2c6ad8e83e2ebbe70fb05e51d61e45e63078b40c75ea419"
SWITCH = "use_cython = 'develop' in sys.argv or 'build_ext' in sys.argv"


def pip(command: str, *arguments: str | Path) -> None:
    options = ("--no-deps", "--no-build-isolation")
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)


def main() -> None:
    if not all(map(find_spec, ("Cython", "gym", "requests", "setuptools"))):
        sys.exit("First run pip install '.[learn2learn]' in the project's folder.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "pin.txt").write_text(f"{RELEASE.replace('-', '==')} --hash=sha256:{SHA256}\n")
        pip("download", "--no-binary", "learn2learn", "-r", folder / "pin.txt", "-d", folder)
        with tarfile.open(folder / f"{RELEASE}.tar.gz") as archive:
            archive.extractall(folder)  # The hash fixes its content.
        source = folder / RELEASE
        for generated in source.glob("learn2learn/data/*.c"):
            generated.unlink()
        shutil.rmtree(source / "tests")  # It would be installed as a top-level package.
        setup = source / "setup.py"
        setup.write_text(setup.read_text().replace(SWITCH, "use_cython = True"))
        pip("install", source)


if __name__ == "__main__":
    main()
