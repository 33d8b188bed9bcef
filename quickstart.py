"""Set up .venv beside this file if need be, then train, watch or test. It needs only Python.

python quickstart.py train [flags]    train a Doom agent
python quickstart.py enjoy [flags]    watch it
python quickstart.py test [options]   run the tests
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
TORCH = "torch==2.13.0" if sys.version_info < (3, 15) else "torch>=2.13"  # 2.13.0 has no wheels for later Pythons
PIP = "pip>=24.2"  # older ones refuse some of the packages on PyTorch's index
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"
COMMANDS = {
    "train": ["-m", "sf_examples.train_vizdoom", "--env=doom_health_gathering_supreme"],
    "enjoy": ["-m", "sf_examples.enjoy_vizdoom"],
    "test": ["-m", "pytest"],
}


def has_nvidia_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return tool is not None and subprocess.run([tool, "-L"], capture_output=True).stdout.startswith(b"GPU")


def make_environment(folder: Path, *requirements: str, cuda: bool) -> Path:
    """A virtual environment with PyTorch and the given pip arguments. Returns its Python."""
    python = folder / "bin" / "python"
    pip = [str(python), "-m", "pip", "install", "--quiet", "--prefer-binary"]
    # Another Python's links and packages would stay, and be used.
    is_foreign = (folder / "pyvenv.cfg").is_file() and python.resolve() != Path(sys.executable).resolve()
    subprocess.run([sys.executable, "-m", "venv", *["--clear"] * is_foreign, str(folder)], check=True)
    subprocess.run([*pip, PIP], check=True)
    if cuda or sys.platform != "linux":
        subprocess.run([*pip, TORCH], check=True)
    # On Linux, plain torch is a CUDA build of several GB. "+cpu" can match no such build, wherever pip looks.
    elif "==" not in TORCH or subprocess.run([*pip, f"{TORCH}+cpu"], capture_output=True).returncode:
        subprocess.run([*pip, TORCH, "--index-url", TORCH_CPU_INDEX], check=True)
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
    if not stamp.is_file() or stamp.read_text() not in (wanted, complete):
        print(f"Installing into {VENV}. This takes a few minutes, once.", flush=True)
        try:
            make_environment(VENV, "--editable", f"{ROOT}[{extras}]", cuda=has_nvidia_gpu())
        except subprocess.CalledProcessError:
            sys.exit("The set-up failed, for the reason above. Once that is fixed, the same command carries on.")
        stamp.write_text(wanted)

    if sys.argv[1] == "test":
        os.chdir(ROOT)
    python = str(VENV / "bin" / "python")
    os.execv(python, [python, *COMMANDS[sys.argv[1]], *sys.argv[2:]])


if __name__ == "__main__":
    main()
