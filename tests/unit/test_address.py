"""Which servers are reached without the environment's proxy."""

import pytest

from turnsync.backends.address import is_loopback


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST", "127.0.0.1", "127.8.9.10", "[::1]"])
def test_this_machines_own_addresses_are_loopback(host):
    assert is_loopback(f"http://{host}:4096/prefix")


@pytest.mark.parametrize("host", ["127.example.invalid", "localhost.example.invalid", "192.0.2.1"])
def test_a_host_that_only_looks_like_one_is_not(host):
    assert not is_loopback(f"http://{host}:4096")
