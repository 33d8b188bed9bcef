#!/usr/bin/env bash
# Runs a command beside a one-node Slurm that lasts as long as it does: with_slurm.sh COMMAND ...
# It needs root, and Debian's slurmctld, slurmd, slurm-client and munge. Its network is a private loopback.
# A job in the partition "urgent" preempts those in "main".
set -euo pipefail

if [ -z "${SLURM_NAMESPACES:-}" ]; then
    SLURM_NAMESPACES=1 exec unshare --net --pid --fork --kill-child --mount-proc "$0" "$@"
fi
ip link set lo up
# Without an address other than 127.0.0.1, the C library refuses Slurm's lookups.
ip address add 127.0.0.2/8 dev lo

home=$(mktemp -d)
trap 'rm -rf "$home"' EXIT  # the daemons end with this namespace
chmod 755 "$home"
mkdir "$home/state" "$home/spool"
export SLURM_CONF=$home/slurm.conf
cat > "$SLURM_CONF" <<END
ClusterName=trial
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$home/munge.socket
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=$(nproc)
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
END

mungekey --create --keyfile="$home/munge.key"
munged --force --key-file="$home/munge.key" --socket="$home/munge.socket" --pid-file="$home/munge.pid" \
    --log-file="$home/munge.log" --seed-file="$home/munge.seed"
slurmctld
slurmd
for _ in $(seq 60); do
    if [ "$(sinfo --noheader --partition=main --format=%T)" = idle ]; then
        "$@"
        exit
    fi
    sleep 0.5
done
tail "$home"/*.log
echo "Slurm did not start." >&2
exit 1
