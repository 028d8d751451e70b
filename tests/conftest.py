import os

# The tests' user has the checkout's environment for their own, so their commands get its Python.
for name in ("BALLAST_DEV_PATH", "BALLAST_DEV_VARIABLES"):
    os.environ.pop(name, None)

# Gloo's threads spin while they wait for a lock. On few cores that starves whoever holds it,
# unless waking up does not preempt. Child processes inherit this.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# These take minutes each. One that came last would leave the other workers idle.
LONGEST = (
    "e2e/test_transformers_models",
    "gpu/test_scripts",
    "gpu/test_dry",
    "e2e/test_lost_nodes",
    "e2e/test_scripts",
    "e2e/test_dead_server",
    "e2e/test_chaos",
    "e2e/test_transformers_engine",
    "e2e/test_failing_stores",
    "e2e/test_lost_work",
    "e2e/test_published",
    "e2e/test_fine_tuning_page",
)


def pytest_collection_modifyitems(items):
    paths = tuple(f"tests/{name}.py" for name in LONGEST)
    items.sort(key=lambda item: not item.nodeid.startswith(paths))
