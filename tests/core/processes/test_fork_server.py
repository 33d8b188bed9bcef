"""The fork server that one command leaves for the next."""

from pathlib import Path

import psutil
from running import run_python, wait_until

SCRIPT = """
import os, sys, psutil
from sf_core.processes.spawning import fork_server, share_jax, start_process

open("child.py", "w").write('''
import os, sys
def report(link):
    print(os.getppid(), "jax" in sys.modules, len(os.sched_getaffinity(0)), os.umask(0), flush=True)
''')
import child

def command(with_jax=False):
    with fork_server():
        if with_jax:
            share_jax()
        assert start_process("child", child.report).wait() == 0

os.umask(0o22)
os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])
command(), command(with_jax=True), command(), command(with_jax=True)
psutil.Process().children()[0].kill()
command()
os.environ["OMP_NUM_THREADS"] = "3"
command()
os.umask(0o77)
command()
os.dup2(os.open("redirected", os.O_WRONLY | os.O_CREAT), 1)
command()
"""


def test_it_serves_the_next_command_unless_it_has_died_or_would_pass_on_something_stale():
    result = run_python("-c", SCRIPT)
    assert (result.returncode, result.stderr) == (0, "")

    lines = [*result.stdout.splitlines(), Path("redirected").read_text()]
    servers, has_jax, cpus, umasks = zip(*map(str.split, lines), strict=True)
    assert [servers.index(each) for each in servers] == [0, 1, 0, 1, 4, 5, 6, 6]
    assert has_jax == ("False", "True", "False", "True", *["False"] * 4)
    assert set(cpus) == {"1"} and umasks == (*[str(0o22)] * 6, *[str(0o77)] * 2)

    def is_gone(pid):
        return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE

    assert wait_until(lambda: all(is_gone(int(each)) for each in servers), 10)
