import socket

import pytest

from longstride.errors import SetupError
from longstride.supervisor.ports import bind, free_port


def test_a_free_port_is_not_picked_again():
    # Without the reservation, a thousand picks repeat dozens of times.
    assert len({free_port() for _ in range(1000)}) == 1000


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "0.0.0.0"])
def test_a_free_port_refuses_callers_until_a_server_binds_it(host):
    port = free_port(host)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    with bind(host, port), socket.create_connection(("127.0.0.1", port)) as caller:
        assert caller.getpeername()[1] == port


def test_a_host_that_is_not_this_machine_is_named():
    with pytest.raises(SetupError, match=r"cannot listen on 192\.0\.2\.1"):
        free_port("192.0.2.1")
