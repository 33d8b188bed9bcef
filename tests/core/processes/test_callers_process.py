"""`train` is a guest in its caller's process: in loops, threads, pools, and beside any kind of console."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from running import RUN, TESTS, as_arguments, checkpoints, run_python
from toy_envs import Steady

import sf_core

SMALL = {"num_workers": 1, "num_envs_per_worker": 2, "batch_size": 32, "num_batches_per_epoch": 1, "rollout": 8}
PRELUDE = f"""
import gc, logging, multiprocessing, os, random, resource, signal, socket, sys, threading
import gymnasium as gym, numpy as np, psutil, threadpoolctl, torch, sf_core
from multiprocessing import forkserver, resource_tracker

def train(name, env="CartPole-v1", **flags):
    return sf_core.train(env, experiment=name, seed=1, train_for_env_steps=64, **{SMALL} | flags)
"""
STATE = """
def state():
    logger = logging.getLogger("sf_core")
    return {
        "generators": (random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()),
        "main": sys.modules["__main__"],
        "signals": ([signal.getsignal(each) for each in signal.Signals], signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "logging": (logger.level, logger.propagate, list(logger.handlers), list(logging.root.handlers)),
        "threads": (torch.get_num_threads(), [pool.num_threads for pool in pools], threading.active_count()),
        "surroundings": (dict(os.environ), os.getcwd(), list(sys.path), sys.stdout, sys.stderr),
        "scheduling": (os.sched_getaffinity(0), os.sched_getscheduler(0), resource.getrlimit(resource.RLIMIT_NOFILE)),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "collector": gc.get_freeze_count(),
        "shared memory": open("/proc/self/maps").read().count("memfd:sample-forge"),
        "children": len(psutil.Process().children(recursive=True)),
        "multiprocessing": (
            multiprocessing.get_start_method(allow_none=True),
            dict(vars(forkserver._forkserver)),
            resource_tracker._resource_tracker._pid,
        ),
    }

def in_two_threads():
    threads = [threading.Thread(target=train, args=[f"thread{n}"], kwargs={"serial_mode": n > 0}) for n in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]

def fails():
    try:
        train("fails", callback=lambda run: kept.append(run) or 1 / 0)
    except sf_core.RunError as error:
        kept.append(error)

sys.path.pop(0), gc.disable(), torch.set_num_threads(2), socket.setdefaulttimeout(0.001)
resource.setrlimit(resource.RLIMIT_NOFILE, (500, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
pools = threadpoolctl.ThreadpoolController().lib_controllers
with sf_core.processes.spawning.fork_server():  # It stays, idle, with a socket that leads to it.
    pass
kept, before = [], state()
for use in (
    lambda: train("processes", env="toy_envs:Recall-v0"),
    lambda: train("serial", serial_mode=True, callback=kept.append),
    lambda: sf_core.load_policy("train_dir/serial"),
    lambda: sf_core.main(["enjoy", "--experiment=serial", "--max_num_episodes=1"]),
    in_two_threads,
    fails,
):
    use()
    changed = {name: str((before[name], now))[:600] for name, now in state().items() if now != before[name]}
    assert not changed, (use.__code__.co_firstlineno, changed)
"""


def test_the_process_is_left_as_it_was_and_runs_share_no_log():
    result = run_python("-c", PRELUDE + STATE)
    assert result.returncode == 0 and not result.stderr, result.stderr
    for number in range(3):
        log = Path(f"train_dir/thread{number}/sf_log.txt").read_text()
        assert log.count("Training on") == log.count("Collected") == 1 and f"/thread{number}" in log


def test_garbage_is_collected_though_another_thread_is_collecting():
    script = """
import time, weakref
from sf_core.process_state import collect_garbage

class Cycle:
    def __init__(self): self.itself = self

gc.disable()
collecting = threading.Event()
weakref.finalize(Cycle(), lambda: (collecting.set(), time.sleep(0.3)))
threading.Thread(target=collect_garbage).start()
collecting.wait()
garbage = weakref.ref(Cycle())
collect_garbage()
print(garbage())
"""
    result = run_python("-c", PRELUDE + script)
    assert result.stdout == "None\n", result.stderr


def test_thread_limits_are_restored_though_the_first_thread_to_leave_lives_on():
    script = """
from concurrent.futures import ThreadPoolExecutor
from sf_core.models.devices import _restoring_threads_at_last, limited_to

one, other = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
first, last = _restoring_threads_at_last(), _restoring_threads_at_last()
early, late = limited_to(1), limited_to(1)
# The first thread is overtaken, so it takes the other's limit for the original one.
for thread, block in [(one, first), (other, last), (other, early), (one, late)]:
    thread.submit(block.__enter__).result()
for thread, block in [(other, early), (one, late), (one, first), (other, last)]:
    thread.submit(block.__exit__, None, None, None).result()
print({pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"})
"""
    result = run_python("-c", PRELUDE + script, OPENBLAS_NUM_THREADS="2")
    assert result.stdout == "{2}\n", result.stderr


def test_it_trains_in_a_pools_worker_and_in_a_child_forked_after_a_run():
    script = """
(torch.ones(1000, 1000) @ torch.ones(1000, 1000)).exp(), train("parent")
with multiprocessing.get_context("fork").Pool(1) as pool:
    print("frames", pool.apply_async(train, ["child"], {"encoder_mlp_layers": (512, 512)}).get(100).env_steps)
"""
    (long := Path.cwd() / ("long" * 40)).mkdir()  # too long for a socket's name
    result = run_python("-c", PRELUDE + script, TMPDIR=str(long))
    assert result.stdout.endswith("frames 64\n"), result.stderr


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_env_may_start_and_terminate_a_process_of_its_own(method):
    script = f"""
def simulate(pipe):
    while True:
        pipe.send(pipe.recv() + 2.0)

class Remote(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(1)
    def __init__(self):
        context = multiprocessing.get_context("{method}")
        self.pipe, far = context.Pipe()
        self.child = context.Process(target=simulate, args=[far], daemon=True)
        self.child.start()
    def reset(self, *, seed=None, options=None): return 0, {{}}
    def step(self, action): return self.pipe.send(1) or 0, self.pipe.recv(), True, False, {{}}
    def close(self): self.child.terminate(), self.child.join()

print("reward", train("remote", Remote, max_restarts=0).mean_reward)
"""
    result = run_python("-c", PRELUDE + script)
    assert result.stdout.endswith("reward 3.0\n") and not result.stderr, result.stderr


@pytest.mark.parametrize("serial_mode", [False, True])
@pytest.mark.parametrize("ending", [SystemExit(3), KeyboardInterrupt()])
def test_a_callback_that_exits_leaves_a_checkpoint(serial_mode, ending):
    def callback(run):
        raise ending

    with pytest.raises(type(ending)) as raised:
        sf_core.train(Steady, callback=callback, **SMALL, serial_mode=serial_mode, compile="off")
    assert raised.value is ending and checkpoints()


@pytest.mark.parametrize("serial_mode", [False, True])
@pytest.mark.parametrize("ending", [SystemExit, KeyboardInterrupt])
def test_an_env_that_exits_leaves_a_checkpoint_and_a_failure(serial_mode, ending):
    class Quitter(Steady):
        total = 0

        def step(self, action):
            self.total += 1
            if self.total > 300:
                raise ending
            return super().step(action)

    arguments = as_arguments(SMALL | {"serial_mode": serial_mode, "max_restarts": 0, "compile": "off"})
    assert sf_core.main(["train", *arguments], env=Quitter) == 1 and checkpoints()
    if ending is SystemExit:
        assert sf_core.main(["enjoy", "--max_num_episodes=1000"], env=Quitter) == 1


@pytest.mark.parametrize("serial_mode", [False, True])
@pytest.mark.parametrize("console", ["closed", "unread", "ASCII"])
def test_a_printing_env_outlasts_any_console(console, serial_mode):
    Path("loud.py").write_text(
        "import toy_envs\nclass Loud(toy_envs.Steady):\n"
        "    def step(self, action): return print('歩', flush=True) or super().step(action)\n"
    )
    flags = SMALL | {"env": "loud:Loud", "serial_mode": serial_mode, "train_for_env_steps": 64, "experiment": "迷路"}
    reader, writer = os.pipe()
    os.close(reader)
    shell = {"closed": 'exec "$@" <&- >&-', "unread": 'exec "$@"', "ASCII": 'PYTHONIOENCODING=ascii exec "$@" >out'}
    command = ["sh", "-c", shell[console], "sh", sys.executable, "-m", "sf_core", "train", *as_arguments(flags)]
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, env=environment)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, "") and checkpoints(run=RUN.with_name("迷路"))
    assert console != "ASCII" or r"\u8ff7\u8def" in Path("out").read_text()
