"""Inputs that once broke a parser, and that damage at random would seldom make."""

from tests.parsers.echo_gateway import on_the_loop
from tests.parsers.http_targets import requests_in


def test_any_number_of_offers_to_upgrade_may_come_in_one_packet():
    @on_the_loop
    async def count_requests(data):
        return len(requests_in([data]))

    assert count_requests(b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n" * 2000) == 2000


def test_a_body_no_longer_counts_as_arriving_when_it_is_answered():
    async def check(pieces):
        assert [body for _, _, _, body, *_ in requests_in(pieces)] == [b"hello"]

    on_the_loop(check)([b"POST / HTTP/1.1\r\nContent-Length: 5\r\n\r\nhe", b"llo"])
