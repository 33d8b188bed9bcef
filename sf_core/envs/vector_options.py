"""The flags that choose a vector env or EnvPool, shared by the env families that support them."""

from dataclasses import dataclass

from sf_core.config.flags import Inherit, flag


@dataclass(frozen=True)
class VectorOptions:
    env_agents: int | None = flag(
        None, "Train on vector envs of this many each: the id's native one, if it has one. EnvPool's: 64.", at_least=1
    )
    envpool: bool = flag(False, "Train on EnvPool's version of the env. It needs the envpool extra.")
    envpool_num_threads: int | None = flag(
        None, "Threads of each pool. Default: its worker's CPUs.", inherit=Inherit.NEVER, at_least=1
    )
    envpool_thread_affinity_offset: int = flag(
        -1, "Pin a pool's threads to the CPUs from this one on. -1: no.", inherit=Inherit.NEVER, at_least=-1
    )
    envpool_contact_forces: bool = flag(
        True, "Have a pool compute the contact forces that its env observes, as Gymnasium does.", before=False
    )
