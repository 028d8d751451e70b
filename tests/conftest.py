import os

# The tests' user has the checkout's environment for their own, so their commands get its Python.
for name in ("BALLAST_DEV_PATH", "BALLAST_DEV_VARIABLES"):
    os.environ.pop(name, None)

# Gloo's threads spin while they wait for a lock. On few cores that starves whoever holds it,
# unless waking up does not preempt. Child processes inherit this.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
