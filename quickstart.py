"""Set up .venv beside this file if need be, then train, watch or test. It needs only Python.

python quickstart.py train [flags]    train a Doom agent
python quickstart.py enjoy [flags]    watch it
python quickstart.py test [options]   run the tests
"""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
TORCH = "torch==2.13.0" if sys.version_info < (3, 15) else "torch>=2.13"  # 2.13.0 has no wheels for later Pythons
PIP = "pip>=24.2"  # older ones refuse some of the packages on PyTorch's index
TORCH_INDEX = "https://download.pytorch.org/whl"
DEFAULT_BUILD = "cu130"  # This is what plain `pip install torch` gets on Linux.
# Each build has kernels from one compute capability to another, and needs at least this driver. The best is first.
CUDA_BUILDS = {DEFAULT_BUILD: (7.5, 12.9, 580), "cu126": (5.0, 9.0, 525), "cu129": (7.5, 12.9, 525)}
COMMANDS = {
    "train": ["-m", "sf_examples.train_vizdoom", "--env=doom_health_gathering_supreme"],
    "enjoy": ["-m", "sf_examples.enjoy_vizdoom"],
    "test": ["-m", "pytest"],
}


def torch_build() -> str:
    """Choose the newest build of PyTorch that this machine's GPUs and their driver can run, or else "cpu"."""
    tool = shutil.which("nvidia-smi")
    query = [tool, "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True).stdout if tool else ""
    cards = re.findall(r"^(.+), (\d+\.\d+), (\d+)", answer, re.MULTILINE)

    def usable_with(build: str) -> list[float]:
        lowest, highest, oldest_driver = CUDA_BUILDS[build]
        capabilities = [float(capability) for _, capability, driver in cards if int(driver) >= oldest_driver]
        return sorted((each for each in capabilities if lowest <= each <= highest), reverse=True)

    # Of unlike cards, the newest counts most.
    if usable_with(build := max(CUDA_BUILDS, key=usable_with)):
        return build
    if tool:
        found = ", ".join(f"{name} with driver {driver}" for name, _, driver in cards) or "what nvidia-smi reports"
        print(f"No build of PyTorch fits {found}, so training uses the CPU. A newer driver may help.", flush=True)
    return "cpu"


def make_environment(folder: Path, *requirements: str, build: str) -> Path:
    """Make a virtual environment with that build of PyTorch and the given pip arguments. Return its Python."""
    python = folder / "bin" / "python"
    pip = [str(python), "-m", "pip", "install", "--quiet", "--prefer-binary"]
    # Another Python's links and packages would stay, and be used.
    is_foreign = (folder / "pyvenv.cfg").is_file() and python.resolve() != Path(sys.executable).resolve()
    subprocess.run([sys.executable, "-m", "venv", *["--clear"] * is_foreign, str(folder)], check=True)
    subprocess.run([*pip, PIP], check=True)
    # An exact version makes pip replace another build of the same release, which "==" would accept.
    is_default = build == DEFAULT_BUILD or sys.platform != "linux"
    exact = TORCH.replace("==", "===") if is_default else f"{TORCH}+{build}"
    if is_default:
        subprocess.run([*pip, exact], check=True)
    elif "==" not in TORCH:
        subprocess.run([*pip, TORCH, "--index-url", f"{TORCH_INDEX}/{build}"], check=True)
    elif subprocess.run([*pip, exact], capture_output=True).returncode:
        subprocess.run([*pip, exact, "--index-url", f"{TORCH_INDEX}/{build}"], check=True)
    subprocess.run([*pip, *requirements], check=True)
    return python


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("sample-forge needs Python 3.11 or newer.")
    if sys.platform == "darwin" and platform.machine() == "x86_64":
        sys.exit("PyTorch has no recent build for Intel Macs. Use Linux, or on Apple silicon a Python built for arm64.")

    stamp = VENV / "installed.txt"
    built_from = (ROOT / "pyproject.toml").read_bytes()
    extras = "all" if sys.argv[1] == "test" else "mujoco,atari"  # the tests also need EnvPool, which takes 700 MB
    wanted, complete = (f"{ROOT}[{each}] {hashlib.sha256(built_from).hexdigest()}" for each in (extras, "all"))
    installed, _, its_build = (stamp.read_text() if stamp.is_file() else "").partition("\n")
    build = torch_build()
    # Every build runs on a CPU, so a node without a GPU leaves a shared environment as it is.
    if installed not in (wanted, complete) or build not in ("cpu", its_build):
        print(f"Installing into {VENV}. This takes a few minutes, once.", flush=True)
        try:
            make_environment(VENV, "--editable", f"{ROOT}[{extras}]", build=build)
        except subprocess.CalledProcessError:
            sys.exit("The set-up failed, for the reason above. Once that is fixed, the same command carries on.")
        stamp.write_text(f"{wanted}\n{build}")

    if sys.argv[1] == "test":
        os.chdir(ROOT)
    python = str(VENV / "bin" / "python")
    os.execv(python, [python, *COMMANDS[sys.argv[1]], *sys.argv[2:]])


if __name__ == "__main__":
    main()
