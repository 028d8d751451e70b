"""A short run of `./dev bench chaos`."""

import pytest

from bench import chaos


@pytest.mark.service
def test_random_kills_of_ranks_agent_and_server_end_bit_identical(tmp_path):
    dealt = chaos.run(tmp_path, faults=25, seed=1, steps=120)
    assert {victim for victim, _ in dealt} == {
        "rank",
        "agent",
        "server",
        "both",
        "storage",
        "database",
    }
    assert {moment for _, moment in dealt} == {"at random", "in a save", "in a restore"}


def test_deaths_of_nodes_partitions_and_outages_of_the_store_end_bit_identical(machines):
    dealt = chaos.run_apart(machines, faults=11, seed=1, steps=150)
    assert len(dealt) == 7
