import atexit
import contextlib
import gc
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import torch
import vizdoom
from pretend_cuda import pretending
from running import RECALL, Program, run_command
from stand_in_hub import StandInHub
from torch import distributed

from sf_core.processes.spawning import fork_server

# The Hub's client reads this once, when a test module imports it. So only a process of its own can reach the stand-in.
os.environ["HF_ENDPOINT"] = "http://127.0.0.1:1"
# In the programs that we start, idle threads would spin on the core that another test is using.
os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_THREAD_TIMEOUT="4")
os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="state-")  # for the key that signs runs
atexit.register(shutil.rmtree, os.environ["XDG_STATE_HOME"], ignore_errors=True)
torch.set_num_threads(1)
gc.set_threshold(100_000)  # as in sitecustomize.py
with contextlib.suppress(ImportError):  # it comes with a CUDA build, and crashes if it is loaded after OSMesa
    import triton  # noqa: F401
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in its background jobs
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and nohup this one

HAS_CUDA = torch.cuda.is_available()
EXTRAS = "faster_fifo|onnx|onnxruntime|optuna|pettingzoo|wandb"


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """`-m cuda` must run where no extra can be installed, and the files that import one have no such test."""
    report = yield
    missing = re.search(rf"No module named '({EXTRAS})'", str(report.longrepr)) if report.failed else None
    if missing and collector.config.getoption("markexpr") == "cuda":
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, missing[0])
    return report


@pytest.fixture(scope="session", autouse=True)
def one_fork_server():
    """Each run would start its own, and import PyTorch again. Programs that the tests start still do."""
    with fork_server():
        yield


@pytest.fixture(autouse=True)
def quick_collections():
    """Each run ends with a full garbage collection, which need not search what pytest and earlier imports hold."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def gpus_only_if_marked(request, monkeypatch):
    """Otherwise --device=auto would make every test a GPU run, with another layout."""
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    elif not HAS_CUDA:
        pytest.skip("no CUDA device")
    else:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # the references are exact float32


@pytest.fixture
def pretend_gpu(gpus_only_if_marked):
    with pretending() as driver:
        yield driver


def device_for(request):
    if request.param == "pretend":
        request.getfixturevalue("pretend_gpu")
    return torch.device({"cpu": "cpu", "pretend": "cuda:1", "cuda": "cuda:0"}[request.param])


@pytest.fixture(params=["cpu", "pretend", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return device_for(request)


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request):
    return device_for(request)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def device_flag(request):
    """For whole runs, which are slow on the pretend GPU. test_gpu_runs.py has those."""
    return request.param


@pytest.fixture(scope="session")
def compiler_cache(tmp_path_factory):
    """One for all tests and both workers, since each compilation takes seconds."""
    (
        folder := tmp_path_factory.getbasetemp().parent
        / f"compiled-{os.environ.get('PYTEST_XDIST_TESTRUNUID', os.getpid())}"
    ).mkdir(0o700, exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, compiler_cache):
    """Each test has an empty working directory, no display, no Hub login and no way to the Hub or to packages."""
    monkeypatch.chdir(tmp_path)
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path.with_name(f"{tmp_path.name}-hf")))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path.with_name(f"{tmp_path.name}-cache")))
    (cache / "sample-forge").mkdir(parents=True)
    (cache / "sample-forge" / "compiled").symlink_to(compiler_cache)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    torch.manual_seed(0)


@pytest.fixture
def hub(monkeypatch):
    with StandInHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_writer")
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")  # the stand-in takes large files by LFS
        yield server
        server.shutdown()


@pytest.fixture
def fault(monkeypatch, tmp_path):
    """Arranges what toy_envs:Faulty-v0 does, and gives a function for the seconds since it first did."""

    def arrange(kind, moment, once=False):
        settings = {"FAULT": kind, "FAULT_AT": moment, "FAULT_LOG": tmp_path / "fault", "FAULT_ONCE": "1" * once}
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        return lambda: time.time() - float((tmp_path / "fault").read_text())

    return arrange


@pytest.fixture(scope="session")
def recall_run_original(tmp_path_factory):
    train_dir = tmp_path_factory.mktemp("trained")
    flags = RECALL | {"save_best_after": 0, "experiment_summaries_interval": 0.2}
    assert run_command("train", **flags, serial_mode=True, train_dir=train_dir) == 0
    return train_dir


@pytest.fixture
def recall_run(recall_run_original, tmp_path):
    """A trained agent for the memory task, moved to where a bare command looks."""
    shutil.copytree(recall_run_original, tmp_path / "train_dir")
    return tmp_path / "train_dir" / "default_experiment"


@pytest.fixture(scope="session", autouse=True)
def has_network_namespaces(tmp_path_factory):
    """Where the system forbids them, as Docker does, stand-ins for its tools let Doom's matches run all the same."""
    if subprocess.run("unshare --map-root-user --net true", shell=True, capture_output=True).returncode == 0:
        return True
    folder = tmp_path_factory.mktemp("programs")
    for name, script in (("unshare", "echo ready; cat"), ("nsenter", 'shift 4; exec "$@"')):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o700)
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    return False


@pytest.fixture
def stand_in_wads():
    """Maps that ViZDoom ships, put in the cache under the names of those that would be downloaded."""
    stand_ins = {"two_colors_easy": "health_gathering", "two_colors_hard": "health_gathering", "dwango5": "cig"}
    stand_ins |= {"ssl2": "multi_duel", "battle": "deathmatch", "battle2": "deathmatch"}
    (cache := Path(os.environ["XDG_CACHE_HOME"], "sample-forge", "wads")).mkdir(parents=True)
    for name, shipped in stand_ins.items():
        (cache / f"{name}.wad").symlink_to(Path(vizdoom.scenarios_path, f"{shipped}.wad"))
    return cache


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:1"}
    settings |= dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path / "client"))
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)


@pytest.fixture
def start_rank():
    """As torchrun would on two nodes. Rank 1's train_dir is its own."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = distributed.TCPStore(
        "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=False
    )
    with contextlib.ExitStack() as stack:

        def start(index, **flags):
            place = [f"RANK={index}", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={store.port}"]
            prefix = ["env", *place, "TORCHELASTIC_USE_AGENT_STORE=True"]
            flags = ({"train_dir": "elsewhere"} if index else {}) | flags
            return stack.enter_context(Program("sf_core", "train", prefix=prefix, **flags))

        yield start
