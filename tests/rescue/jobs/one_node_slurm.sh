# Starts a Slurm of one node in the working folder, runs "$@" to submit job 1, and shows that job when it has ended.
# It touches no cgroup. The caller's process namespace ends the daemons.
mkdir state
head -c 1024 /dev/urandom > munge.key
chmod 600 munge.key
mount -t tmpfs none /run
munged --force --socket /run/munge.socket --key-file "$PWD/munge.key" --pid-file /run/munge.pid \
    --log-file "$PWD/munge.log" --seed-file /run/munge.seed
export SLURM_CONF=$PWD/slurm.conf
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket=/run/munge.socket,cred_expire=5
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
StateSaveLocation=$PWD/state
SlurmdSpoolDir=/run/spool
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1 RealMemory=2000
PartitionName=main Nodes=ALL Default=YES State=UP
CONF
printf 'CgroupPlugin=cgroup/v1\nCgroupAutomount=no\n' > cgroup.conf
mkdir /run/spool
slurmctld
slurmd
"$@"
for _ in $(seq 240); do
    scontrol show job 1 | grep -Eq 'JobState=(COMPLETED|FAILED)' && break
    sleep 1
done
scontrol show job 1
