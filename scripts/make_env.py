"""Create or update the development environment: `python scripts/make_env.py VENV TORCH_REQUIREMENT`."""

import re
import subprocess
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

OLDEST_TORCH = (2, 11)
WITH_ESCNN = sys.version_info < (3, 13)  # it needs NumPy 1, which has no build for a later Python


def usable_torch_site() -> Path | None:
    """The site folder of this interpreter's torch, if it has one that is new enough."""
    try:
        torch = metadata.distribution("torch")
    except metadata.PackageNotFoundError:
        return None
    version = tuple(map(int, re.findall(r"\d+", torch.version)[:2]))
    return Path(str(torch.locate_file(""))) if version >= OLDEST_TORCH else None


def requirements() -> list[str]:
    import tomllib  # here, so that an older Python gets as far as the message about its version

    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    return [*project["dependencies"], *(extras["escnn"] if WITH_ESCNN else []), *extras["dev"]]


def main(folder: Path, torch_requirement: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Set-up needs Python 3.11 or later. Name one, as in `make setup BASE_PYTHON=python3.12`.")
    python = folder / "bin" / "python"

    def pip(*arguments: str, quiet: bool = False) -> bool:
        return subprocess.run([python, "-m", "pip", *arguments], capture_output=quiet).returncode == 0

    def install(*arguments: str) -> None:
        if not pip("install", *arguments):
            sys.exit(f"`pip install {' '.join(arguments)}` failed; its output is above.")

    if not (folder / "bin" / "pip").exists():
        venv.create(folder, with_pip=True, symlinks=True)
        if site := usable_torch_site():
            # It may be a build for this machine's GPU, so borrow it. What pip adds goes in the new folder.
            own_site = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
            Path(own_site, "borrowed_torch.pth").write_text(f"{site}\n")
        install("--quiet", "--upgrade", "pip")  # Python 3.11's own takes twice as long over the dependencies
    # The kernels need none of the dependencies, so they compile while pip fetches those.
    command = [str(python), "-m", "pip", "install", "--no-deps", "--editable", "."]
    with ThreadPoolExecutor(1) as background:
        build = background.submit(
            lambda: subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        )
        if not pip("show", "torch", quiet=True):
            install("--no-warn-conflicts", torch_requirement)
        install("--no-warn-conflicts", *requirements())
        if WITH_ESCNN:
            # See the escnn extra in pyproject.toml. A copy beside a borrowed torch is not ours to patch.
            install("--no-deps", "--ignore-installed", "escnn==1.0.11")
            if subprocess.run([python, "scripts/patch_escnn.py"]).returncode:
                sys.exit("Patching escnn failed; the output is above.")
        print("Waiting for the kernels to compile.", flush=True)
    sys.stdout.buffer.write(build.result().stdout)
    if build.result().returncode:
        sys.exit("Building equidyn failed; the output is above.")
    if not WITH_ESCNN:
        print(
            "This environment has no escnn, which needs NumPy 1 and so Python 3.11 or 3.12. "
            "The models `steerable` and `relaxed_steerable` are not available, and their tests are skipped."
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
