"""Inputs that once broke a parser, and that damage at random would seldom make."""

from tests.parsers.echo_gateway import on_the_loop
from tests.parsers.http_targets import requests_in


def test_any_number_of_offers_to_upgrade_may_come_in_one_packet():
    @on_the_loop
    async def count_requests(data):
        return len(requests_in([data]))

    assert count_requests(b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n" * 2000) == 2000
